// Making elements and wording figures. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// `action` tells a listener further up what the button is for.
export const button = (action, ...children) =>
  Object.assign(element("button", "", ...children), { type: "button", value: action });

// A page that is served in plain HTTP has no `navigator.clipboard`, but may still copy on a click.
export function copy(text, pressed) {
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put);
  pressed.textContent = document.execCommand("copy") ? "Copied" : "Select it to copy";
  document.removeEventListener("copy", put);
  setTimeout(() => (pressed.textContent = "Copy"), 1500);
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Make `shown`'s children like `wanted`'s, and leave alone what is the same, so that a selection
// or an animation outlives the update.
export function update(shown, wanted) {
  const children = [...wanted.childNodes];
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== child.data) old.data = child.data;
    } else {
      for (const name of new Set([...old.getAttributeNames(), ...child.getAttributeNames()])) {
        const value = child.getAttribute(name);
        if (value === old.getAttribute(name)) continue;
        if (name === "style")
          old.style.cssText = child.style.cssText; // as the policy allows
        else if (value === null) old.removeAttribute(name);
        else old.setAttribute(name, value);
      }
      update(old, child);
    }
  });
}

export function setText(target, text) {
  if (target.textContent !== String(text)) target.textContent = text;
}

function scaled(value, step, units) {
  if (value === null) return "unknown";
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= step;
  return `${value.toFixed(value && value < 9.95 ? 1 : 0)} ${units[unit]}`;
}

export const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const rate = (bytes) =>
  scaled(bytes && 8 * bytes, 1000, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s"]);
export const delay = (seconds) => scaled(seconds && 1e6 * seconds, 1000, ["µs", "ms", "s"]);
export const percent = (share) => (share === null ? "unknown" : `${Math.round(100 * share)}%`);
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
