// The folded sections of a reply: its reasoning, its sources and its candidates.

import { button, element, note } from "./dom.js";
import { link } from "./markdown.js";

const SCORES = ["decode_score", "nsp_score", "consensus_score", "ranking_score"];

export function section(name, summary, ...content) {
  return element("details", { class: name }, element("summary", { "data-name": name }, summary), ...content);
}

export function plainText(text) {
  return element("p", { class: "plain", dir: "auto" }, text);
}

export function sourcesView(sources) {
  if (!sources.length) return null;
  const items = sources.map((source) => {
    const names = [source.title, source.file, source.id].filter((name) => name || name === 0).map(String);
    const [heading, ...others] = new Set(names);
    const facts = note([...others, `score ${source.score.toFixed(3)}`].join(" · "));
    const title = element("strong", { dir: "auto" }, link(source.url ?? "", heading) ?? heading);
    return element("li", {}, title, facts, plainText(source.text));
  });
  return section("sources", sources.length === 1 ? "1 source" : `${sources.length} sources`, element("ol", {}, items));
}

/** `onPick` gets the index of a candidate that the user prefers. Without it, none can be picked. */
export function candidatesView(reply, onPick) {
  const { candidates, scoreWeights } = reply;
  if (candidates.length < 2) return null;
  const terms = Object.entries(scoreWeights);
  const isOneScore = terms.length === 1 && terms[0][1] === 1;
  const deciding = isOneScore ? terms[0][0] : "score";
  const computed = [...SCORES, "length"].filter((name) => name in candidates[0]);
  const others = computed.filter((name) => name !== deciding && (name !== "length" || name in scoreWeights));
  const columns = [deciding, ...others];

  const classOf = (name) => (name === deciding ? "number deciding" : "number");
  const headers = columns.map((name) => element("th", { scope: "col", class: classOf(name) }, name));
  const rows = candidates.map((candidate, index) => {
    const cells = columns.map((name) => {
      const value = name === "score" ? weightedSum(candidate, terms) : candidate[name];
      return element("td", { class: classOf(name), "data-label": name }, value.toFixed(name === "length" ? 0 : 3));
    });
    const text = element("td", {}, plainText(candidate.response), marks(reply, index, onPick));
    return element("tr", { class: index === 0 ? "winner" : null }, text, cells);
  });
  const head = element("thead", {}, element("tr", {}, element("th", { scope: "col" }, "reply"), headers));
  const rule = isOneScore ? deciding : `score = ${formula(terms)}`;
  const demotion = candidates.some((candidate) => candidate.demoted) ? " Demoted candidates come last." : "";
  const table = element(
    "table",
    {},
    element("caption", {}, `Chosen by the highest ${rule}.${demotion}`),
    head,
    element("tbody", {}, rows),
  );
  return section("candidates", `${candidates.length} candidates`, table);
}

/** The server's own `score` has the demotion in it, which the table says in words. */
function weightedSum(candidate, terms) {
  return terms.reduce((sum, [name, weight]) => sum + weight * candidate[name], 0);
}

function formula(terms) {
  const parts = terms.map(([name, weight]) => (weight === 1 ? name : `${weight} × ${name}`));
  return parts.join(" + ").replaceAll("+ -", "− ");
}

function marks(reply, index, onPick) {
  const candidate = reply.candidates[index];
  const isPicked = reply.better?.candidate === index;
  const text = candidate.response.trim();
  const canPick = onPick && text && text !== reply.content.trim();
  const pickAttributes = { "data-name": `pick ${index}`, "aria-pressed": isPicked, class: "small" };
  return element(
    "div",
    { class: "row" },
    index === 0 && element("span", { class: "badge" }, "Chosen"),
    candidate.demoted && element("span", { class: "note" }, `Demoted: ${candidate.demoted}`),
    canPick && button("This is better", () => onPick(isPicked ? null : index), pickAttributes),
  );
}
