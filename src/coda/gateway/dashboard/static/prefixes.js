// Lost prefixes: why rounds computed again what their sessions had computed, and what to do.

import { call } from "./api.js";
import { $, el, fill } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";
import { drawRows } from "./table.js";
import { view } from "./view.js";

// These figures are summed from single requests, so they are asked for less often than the rest.
const REFRESH_MS = 10_000;

let asked = "";
let timer = null;
let latestCall = 0;

export async function refreshPrefixes(state) {
  const subject = JSON.stringify([view.span_s, view.until, state.user, state.sees_all]);
  if (subject === asked && timer !== null) return;
  if (subject !== asked) draw(null, "Loading…");
  asked = subject;
  clearTimeout(timer);
  timer = setTimeout(() => (timer = null), REFRESH_MS);
  const thisCall = ++latestCall;
  const span = { since: Math.floor(state.since), until: Math.ceil(state.until) };
  try {
    const found = await call("dashboard/prefixes", span);
    if (thisCall === latestCall) draw(found, summary(found, state));
  } catch (error) {
    if (thisCall === latestCall) draw(null, error.message);
  }
}

function summary({ num_requests, is_cut, hit_rate, num_losses, lost_tokens, lost_s }, { sees_all }) {
  if (!num_requests) return `No request ${sees_all ? "" : "of yours "}has been answered in this span.`;
  const among = `Of ${sees_all ? "" : "your "}${is_cut ? "latest " : ""}${plural(num_requests, "request")}`;
  const hits = hit_rate == null ? "The workers report no cache hits." : `${percent(hit_rate)} of prompt tokens were cached.`;
  if (!num_losses) return `${among}, none lost its session's cached prefix. ${hits}`;
  const time = lost_s ? `, which took about ${duration(lost_s)}` : "";
  return `${among}, ${count(num_losses)} had to compute ${plural(lost_tokens, "token")} again${time}. ${hits}`;
}

function draw(found, sentence) {
  const { causes = [], users = [], clients = [], num_users = 0 } = found ?? {};
  const tag = (cause) => el("span", "tag muted", cause);
  const keyOf = (group) => group.key;
  const losses = (group) => [count(group.num_losses), count(group.lost_tokens), duration(group.lost_s || null)];
  const figures = (group) => [percent(group.hit_rate), ...losses(group), group.main_cause ? tag(group.main_cause) : "–"];
  fill($("#prefixes-summary"), sentence);
  $("#loss-causes").hidden = !causes.length;
  $("#loss-groups").hidden = !users.length;
  drawRows($("#loss-causes"), causes, keyOf, (cause) => [
    [el("b", "", cause.title), " ", tag(cause.key), el("small", "muted", cause.remedy)],
    ...losses(cause),
  ]);
  drawRows($("#loss-users"), users, keyOf, (user) => [
    [el("bdi", "name", user.name), user.name === user.key ? "" : el("small", "muted", user.key)],
    ...figures(user),
  ]);
  $("#loss-users caption").hidden = num_users <= users.length;
  fill($("#loss-users caption"), `The ${users.length} of ${plural(num_users, "user")} who lost most`);
  drawRows($("#loss-clients"), clients, keyOf, (client) => [el("bdi", "", client.key), ...figures(client)]);
}
