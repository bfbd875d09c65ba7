// Changes that the reader must not miss: the outcome of a drain, and a restart of the gateway.

import { call } from "./api.js";
import { $, fill } from "./dom.js";
import { address, clock } from "./format.js";

let previous = null;
let unconfirmed = null;

function notify(text) {
  $("#notice").hidden = !text;
  fill($("#notice p"), text);
}

$("#notice button").addEventListener("click", () => notify(""));

/** Returns false if the key was not accepted. */
export async function setDraining(url, shouldDrain) {
  notify("");
  unconfirmed = null;
  try {
    await call("admin/drain", { worker: url }, shouldDrain ? "POST" : "DELETE");
  } catch (error) {
    if (error.status === 401) return false;
    // Only a refusal proves that nothing happened. A gateway that is stuck acts when it wakes.
    if (error.status >= 400 && error.status < 500 && error.status !== 408) {
      notify(`Nothing was changed. ${error.message}`);
    } else {
      unconfirmed = { url, shouldDrain };
      notify(`${error.message} ${address(url)} may still be ${shouldDrain ? "drained" : "put back"}.`);
    }
  }
  return true;
}

export function followState(state) {
  const isDraining = (url) => state.workers.find((worker) => worker.url === url)?.is_draining;
  if (previous && state.started_at !== previous.started_at) {
    const drained = previous.workers.filter((worker) => worker.is_draining && !worker.is_leaving);
    const lost = drained.filter(({ url }) => isDraining(url) === false).map(({ url }) => address(url));
    const sentences = [
      state.started_at > previous.started_at
        ? `The gateway restarted at ${clock(state.started_at)}.`
        : "Another gateway now answers this page.",
      !state.is_in_file && "It has no history file, so it has forgotten earlier requests and drains.",
      lost.length && `No longer drained: ${lost.join(", ")}.`,
    ];
    unconfirmed = null;
    notify(sentences.filter(Boolean).join(" "));
  } else if (unconfirmed && isDraining(unconfirmed.url) === unconfirmed.shouldDrain) {
    notify(`${address(unconfirmed.url)} has been ${unconfirmed.shouldDrain ? "drained" : "put back"} after all.`);
    unconfirmed = null;
  }
  previous = state;
}
