// The Markdown that chat models write, as elements. HTML in it stays text, and an image is never loaded.
// A part that is not yet complete, as while a reply streams, is shown as it stands.

import { element } from "./dom.js";
import { copyButton } from "./notices.js";

const MAX_DEPTH = 8; // of lists and quotations inside each other
const FENCE = /^( *)(`{3,}(?!`)(?!.*`)|~{3,})(.*)$/s;
const HEADING = /^ {0,3}(#{1,6}) +(\S.*)$/s;
const RULE = /^ {0,3}(?:-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +(?=\S)/;
const ALIGNMENT = /^:?-+:?$/;

// Every span has a length limit, so that a text full of unclosed marks takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#>])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})\)/,
    /(?<address>https?:\/\/(?:[\w.~:/?#@!$&+,;=%-]|\([\w%-]{0,100}\)){1,1000})(?<![.:?!,;])/,
    /\*\*(?=\S)(?<strong>.{1,1000}?)(?<=\S)\*\*(?!\*)/,
    /(?<![\w*])\*(?=[^\s*])(?<starred>.{1,1000}?)(?<=[^\s*])\*(?![\w*])/,
    /(?<!\w)_(?=[^\s_])(?<underscored>.{1,1000}?)(?<=[^\s_])_(?!\w)/,
    /~~(?=\S)(?<deleted>.{1,1000}?)(?<=\S)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

const sources = new WeakMap(); // the text that each block was made from

/** Blocks that have not changed keep their elements, so that their text can be selected while a reply grows. */
export function renderMarkdown(parent, text) {
  const blocks = readBlocks(text.split(/\r\n?|\n/), 0);
  let kept = 0;
  while (kept < blocks.length && sources.get(parent.children[kept]) === blocks[kept].source) kept += 1;
  while (parent.children.length > kept) parent.lastElementChild.remove();
  for (const block of blocks.slice(kept)) sources.set(parent.appendChild(block.build()), block.source);
  return parent;
}

function readBlocks(lines, depth) {
  const blocks = [];
  let start = 0;
  while (start < lines.length) {
    if (isBlank(lines[start])) {
      start += 1;
      continue;
    }
    const read = readerAt(lines, start, depth) ?? readParagraph;
    const { end, build } = read(lines, start, depth);
    blocks.push({ source: lines.slice(start, end).join("\n"), build });
    start = end;
  }
  return blocks;
}

/** The reader of the block that starts at this line, or null for ordinary text. */
function readerAt(lines, index, depth) {
  const line = lines[index];
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (RULE.test(line)) return () => ({ end: index + 1, build: () => element("hr") });
  if (depth < MAX_DEPTH && QUOTE.test(line)) return readQuote;
  if (depth < MAX_DEPTH && ITEM.test(line)) return readList;
  if (line.includes("|") && isAlignmentRow(lines[index + 1] ?? "")) return readTable;
  return null;
}

function readParagraph(lines, start, depth) {
  const end = endOfRun(lines, start + 1, (line, index) => !isBlank(line) && !readerAt(lines, index, depth));
  return { end, build: () => element("p", { dir: "auto" }, inline(lines.slice(start, end).join("\n"))) };
}

function readCode(lines, start) {
  const [, indentation, fence, language] = FENCE.exec(lines[start]);
  const isClosing = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const closing = endOfRun(lines, start + 1, (line) => !isClosing(line));
  const build = () => {
    const code = lines.slice(start + 1, closing).map((line) => outdent(line, indentation.length)).join("\n");
    const bar = element("div", { class: "bar" }, element("span", {}, language.trim()), copyButton("Copy code", code));
    return element("div", { class: "code" }, bar, element("pre", { tabindex: 0 }, element("code", {}, code)));
  };
  return { end: closing + 1, build };
}

function readHeading(lines, start) {
  const [, marks, text] = HEADING.exec(lines[start]);
  const level = Math.min(marks.length + 2, 6); // the page and the message have the first two levels
  return { end: start + 1, build: () => element(`h${level}`, { dir: "auto" }, inline(text)) };
}

function readQuote(lines, start, depth) {
  const end = endOfRun(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { end, build: () => element("blockquote", {}, buildBlocks(inner, depth + 1)) };
}

function readList(lines, start, depth) {
  const [, indentation, firstNumber] = ITEM.exec(lines[start]);
  const isInside = (line) => isBlank(line) || line.search(/[^ ]/) > indentation.length + 1 || line.startsWith("\t");
  const items = [];
  let end = start;
  while (end < lines.length) {
    const found = ITEM.exec(lines[end]);
    if (!found || Boolean(found[2]) !== Boolean(firstNumber)) break;
    const first = end;
    const width = found[0].length;
    end = endOfRun(lines, first + 1, isInside);
    const rest = lines.slice(first + 1, end).map((line) => outdent(line, width));
    items.push({ number: found[2], lines: [lines[first].slice(width), ...rest] });
  }
  const buildItem = (item) => element("li", { value: item.number }, buildBlocks(item.lines, depth + 1));
  return { end, build: () => element(firstNumber ? "ol" : "ul", { dir: "auto" }, items.map(buildItem)) };
}

function readTable(lines, start) {
  const end = endOfRun(lines, start + 2, (line) => line.includes("|"));
  const row = (tag, line) => element("tr", {}, cellsOf(line).map((cell) => element(tag, {}, inline(cell))));
  const build = () => {
    const head = element("thead", {}, row("th", lines[start]));
    const body = element("tbody", {}, lines.slice(start + 2, end).map((line) => row("td", line)));
    return element("div", { class: "wide", tabindex: 0 }, element("table", {}, head, body));
  };
  return { end, build };
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function isAlignmentRow(line) {
  return line.includes("|") && cellsOf(line).every((cell) => ALIGNMENT.test(cell));
}

function buildBlocks(lines, depth) {
  return readBlocks(lines, depth).map((block) => block.build());
}

function endOfRun(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end += 1;
  return end;
}

function isBlank(line) {
  return line.trim() === "";
}

function outdent(line, width) {
  const spaces = line.search(/[^ ]|$/);
  return line.slice(Math.min(spaces, width));
}

function inline(text, allowsLinks = true) {
  const parts = [];
  let position = 0;
  for (const found of text.matchAll(INLINE)) {
    parts.push(text.slice(position, found.index), span(found.groups, allowsLinks) ?? found[0]);
    position = found.index + found[0].length;
  }
  return [...parts, text.slice(position)];
}

/** Null for something that is to stay as it was written. */
function span({ escaped, code, label, target, address, strong, starred, underscored, deleted }, allowsLinks) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (strong) return element("strong", {}, inline(strong, allowsLinks));
  if (deleted) return element("del", {}, inline(deleted, allowsLinks));
  if (starred || underscored) return element("em", {}, inline(starred ?? underscored, allowsLinks));
  return allowsLinks ? link(target ?? address, label) : null;
}

/** Only to the web, and only when it is clicked. A label cannot hide where it leads, as the host follows it. */
export function link(address, label) {
  if (!/^https?:\/\//i.test(address)) return null;
  let url;
  try {
    url = new URL(address);
  } catch {
    return null;
  }
  const attributes = { href: url.href, target: "_blank", rel: "noopener noreferrer" };
  if (!label || label === address) return element("a", attributes, address);
  const host = element("bdi", { class: "host" }, `(${url.host})`);
  return element("span", {}, element("a", { ...attributes, dir: "auto" }, inline(label, false)), " ", host);
}
