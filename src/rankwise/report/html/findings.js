// A finding, as a card that opens to show its evidence.

function evidenceItem(evidence, button) {
  const where = `Rank ${evidence.rank}${evidence.step === null ? "" : `, step ${evidence.step}`}`;
  const text = `: ${evidence.event} for ${duration(evidence.duration_us)}, at ts ${evidence.time_us.toFixed(0)}; ${evidence.note}. `;
  return el("li", {}, el("b", {}, where), prose(text), button);
}

function findingCard(finding, jumpTo = () => null) {
  const bound = finding.upper_bound ? (finding.remedy?.upper_bound === false ? "about " : "at most ") : "";
  const gain = el("span", { className: "gain" },
    el("b", {}, percent(finding.gain_share)),
    el("small", {}, `${bound}${duration(finding.gain_us)} ${data.has_steps ? ["per", finding.step_kind, "step"].filter(Boolean).join(" ") : "in all"}`),
    el("span", { className: "meter" }, el("i", { style: `width: ${100 * finding.gain_share}%` })),
  );
  const tags = [words(finding.kind), finding.who, `${finding.confidence} confidence`].join(" · ");
  const differences = finding.differences.map((each) => {
    return el("li", {}, `${each.name}: ${duration(each.own_us)} against ${duration(each.peers_us)}`);
  });
  const loads = finding.loads.map((load) => {
    const tokens = load.tokens === null ? "" : `${figure(load.tokens)} tokens, `;
    return el("li", {}, `Rank ${load.rank}: ${tokens}${percent(load.share)} of its group's`);
  });
  const part = (title, body) => (body.childNodes.length ? [el("h3", {}, title), body] : []);
  const detail = el("div", { className: "detail" },
    part("Evidence", el("ul", {}, finding.evidence.map((evidence) => evidenceItem(evidence, jumpTo(evidence))))),
    part("Where it differs from its peers", el("ul", {}, differences)),
    part("What each rank's experts receive in a dispatch", el("ul", {}, loads)),
    part("What to do", el("p", {}, prose(finding.advice))),
    part("The best change that can be planned", el("p", {}, finding.best_change && prose(`${finding.best_change.summary} See \`rankwise what-if TRACES ${finding.best_change.options}\`.`))),
    part("The line to write", el("p", {}, finding.remedy && [el("code", {}, finding.remedy.code), ` with the extra “${finding.remedy.extra}”`])),
    part("Why the confidence is not high", el("p", {}, prose(finding.caveats.join(" ")))),
  );
  const line = finding.remedy && el("code", { className: "remedy" }, finding.remedy.code);
  const summary = el("summary", {}, gain, el("span", {}, prose(finding.summary), line, el("span", { className: "tags" }, tags)));
  return el("details", { className: `card finding${finding.upper_bound ? "" : " blames"}` }, summary, detail);
}
