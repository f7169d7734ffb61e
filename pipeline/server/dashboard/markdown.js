// Markdown as elements. markdown-it only parses: its tokens become nodes of the kinds below, and no
// string is ever taken for markup. HTML stays text, and an image is a link, so nothing is fetched.

import { button, element } from "./dom.js";
import MarkdownIt from "./markdown-it.js";

const parser = new MarkdownIt({ html: false });
const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote table thead tbody tr th td em strong s".split(" "));

function link(href, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return element("span", "", ...children);
  const made = element("a", "", ...children);
  return Object.assign(made, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function opened(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  const align = token.attrGet("style")?.match(/right|center/)?.[0] ?? "";
  const made = element(TAGS.has(token.tag) && !token.hidden ? token.tag : "span", align);
  if (token.tag === "ol") made.start = Number(token.attrGet("start") ?? 1);
  return made;
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block": {
      const bar = element("div", "bar", element("span", "", token.info.trim()), button("copy-code", "Copy"));
      return element("div", "code", bar, element("pre", "", element("code", "", token.content)));
    }
    case "code_inline":
      return element("code", "", token.content);
    case "image":
      return link(token.attrGet("src"), `[image: ${token.content}]`);
    case "softbreak":
    case "hardbreak":
      return element("br", "");
    case "hr":
      return element("hr", "");
    default:
      return token.content;
  }
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(opened(token)));
    else if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(token.children, open.at(-1));
    else open.at(-1).append(leaf(token));
  }
  return root;
}

export const markdown = (text) => build(parser.parse(text, {}), element("div", "content"));
