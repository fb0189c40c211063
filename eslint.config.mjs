import { readFileSync, readdirSync } from "node:fs";
import js from "@eslint/js";
import globals from "globals";

const REPORT = "src/rankwise/report/html", LIVE = "src/rankwise/live", DASHBOARD = "src/rankwise/history/dashboard";
const MEMORY = "src/rankwise/allocations";
const SHARED = ["common.js", "table.js", "charts.js", "findings.js"].map((name) => `${REPORT}/${name}`);
const scriptsIn = (folder) => readdirSync(folder).filter((name) => name.endsWith(".js")).map((name) => `${folder}/${name}`);

// A page's scripts are joined into one, so each may use what the others declare at their top level.
function declaredIn(paths) {
  const lines = paths.flatMap((path) => readFileSync(path, "utf8").match(/^(?:async function|function|const|let) .*/gm));
  const names = lines.flatMap((line) => line.match(/^(?:const|let) [[{](.*?)[\]}] =/)?.[1].match(/\w+/g) ?? [
    line.match(/(?:function|const|let) (\w+)/)[1],
    ...(line.includes("function") ? [] : [...line.matchAll(/, (\w+) = /g)].map((found) => found[1])),
  ]);
  return Object.fromEntries(names.map((name) => [name, "writable"]));
}

export default [REPORT, LIVE, DASHBOARD, MEMORY].map((folder) => ({
  files: [`${folder}/*.js`],
  languageOptions: {
    sourceType: "script",
    globals: { ...globals.browser, uPlot: "readonly", ...declaredIn([...SHARED, ...scriptsIn(folder)]) },
  },
  rules: {
    ...js.configs.recommended.rules,
    eqeqeq: "error",
    "no-redeclare": ["error", { builtinGlobals: false }],
    "no-unused-vars": ["error", { vars: "local", argsIgnorePattern: "^_$" }],
    "no-eval": "error",
    "no-implied-eval": "error",
    "no-restricted-properties": ["error", ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property }))],
    "no-var": "error",
    "prefer-const": ["error", { destructuring: "all" }],
  },
}));
