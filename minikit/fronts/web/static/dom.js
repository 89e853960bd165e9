// Makes elements and words. Text always goes in as text; `showRendered` is the one door for HTML.

export const byId = (id) => document.getElementById(id);

/** As in h("a.save", {href, onclick}, "Save"). Attributes are optional; empty children are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const button = (selector, label, onclick) => h(selector, { type: "button", onclick }, label);

/** Only for HTML that the server's renderer made. */
export function showRendered(element, html) {
  element.innerHTML = html;
  for (const link of element.querySelectorAll("a")) {
    link.target = "_blank";
    link.rel = "noopener noreferrer";
  }
  return element;
}

export const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

export function imagesIn(blocks) {
  return blocks
    .filter((block) => block.type === "image" && IMAGE_TYPES.includes(block.source.media_type))
    .map(({ source }) => h("img", { alt: "An image", src: `data:${source.media_type};base64,${source.data}` }));
}

export const textOf = (blocks) =>
  blocks.filter((block) => block.type === "text").map((block) => block.text).join("\n");

/** Of a line that a progress bar redrew with carriage returns, only its last state is kept. */
export function withoutTerminalCodes(text) {
  const lines = text.split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "");
  return lines.join("\n").replace(/\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]/g, "");
}

export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const dollars = (amount) => `$${amount.toFixed(amount && amount < 0.1 ? 3 : 2)}`;

export const table = (rows) =>
  h("dl.arguments", rows.flatMap(([name, value]) => [h("dt", name), h("dd.code", value)]));

/** Gives a function that runs `action` soon, once however often it is called meanwhile. */
export function soon(action, milliseconds) {
  let timer = null;
  return () => {
    timer ??= setTimeout(() => {
      timer = null;
      action();
    }, milliseconds);
  };
}

const ofUser = (key) => `${sessionStorage.getItem("user")}:${key}`;

/** Keeps a value for this tab and its user, across reloads. It is dropped if the browser has no room. */
export function remember(key, value) {
  try {
    sessionStorage.setItem(ofUser(key), JSON.stringify(value));
  } catch {
    sessionStorage.removeItem(ofUser(key));
  }
}

export const recall = (key) => JSON.parse(sessionStorage.getItem(ofUser(key)));
