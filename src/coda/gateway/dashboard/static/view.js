// What the reader has chosen to look at. It lives in the URL's fragment, so that it survives a
// reload and can be sent to a colleague. The fragment never reaches a server, and holds no key.

const DEFAULTS = { span_s: "900", until: "", class: "interactive", timeline_s: "60", find: "", sort: "", row: "" };
const FORMS = {
  span_s: /^[1-9]\d{1,8}$/,
  until: /^[1-3]\d{9}$/,
  class: /^(interactive|background)$/,
  timeline_s: /^(60|300|900)$/,
  find: /^.{0,256}$/su,
  sort: /^-?\w+$/,
  row: /^\d{1,19}$/,
};

export const view = {};

export function loadView() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(DEFAULTS)) {
    view[name] = given.has(name) && FORMS[name].test(given.get(name)) ? given.get(name) : value;
  }
}

/** With `isStep`, the browser's Back button undoes the change. */
export function changeView(changes, isStep = false) {
  for (const [name, value] of Object.entries(changes)) view[name] = String(value);
  const fragment = new URLSearchParams(Object.entries(view).filter(([name, value]) => value !== DEFAULTS[name]));
  history[isStep ? "pushState" : "replaceState"](null, "", `${location.pathname}${fragment.size ? "#" : ""}${fragment}`);
}

loadView();
