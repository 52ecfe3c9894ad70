import { useState } from "preact/hooks";
import { Fold } from "./blocks/blocks.tsx";
import { useView } from "./context.ts";
import { count } from "./format.ts";
import { highlighted } from "./highlight.tsx";
import type { Finding, Summary } from "./page.ts";

const SHOWN_AT_FIRST = 3;

function FindingCard({ finding }: { finding: Finding }) {
  const { select } = useView();
  return (
    <li class="etx-finding" data-tone={finding.severity}>
      <div>
        <span class="etx-badge">{finding.severity}</span>
        {finding.message}
      </div>
      {finding.source && (
        <code title={finding.where ?? ""}>{highlighted(finding.source, "python")}</code>
      )}
      <div class="etx-faint">
        {finding.cost && `Cost: ${finding.cost}. `}
        {finding.advice} {finding.ops.length > 0 && (
          <button
            type="button"
            class="etx-link"
            onClick={() => select(finding.ops)}
          >
            Select {count(finding.ops.length, "op")}
          </button>
        )}
      </div>
      {finding.code && (
        <Fold
          summary={`Fix: ${finding.fix}`}
          blocks={[finding.code]}
          height={320}
        />
      )}
    </li>
  );
}

export function Top({ title, summary }: { title: string; summary: Summary }) {
  const [all, setAll] = useState(false);
  const { findings } = summary;
  const urgent = findings.filter((finding) => finding.severity !== "info").slice(0, SHOWN_AT_FIRST);
  const rest = findings.length - urgent.length;
  return (
    <header>
      <div class="etx-title">
        <h2>{title}</h2>
        <span class="etx-faint">{summary.subtitle}</span>
      </div>
      <p class="etx-verdict" data-tone={summary.tone} role="status">{summary.verdict}</p>
      {summary.stats.length > 0 && (
        <dl class="etx-stats">
          {summary.stats.map(([label, value, note]) => (
            <div key={label}>
              <dt>{label}</dt>
              <dd>{value}</dd>
              <dd class="etx-faint">{note}</dd>
            </div>
          ))}
        </dl>
      )}
      <ol class="etx-findings">
        {(all ? findings : urgent).map((finding) => (
          <FindingCard key={finding.message} finding={finding} />
        ))}
      </ol>
      {rest > 0 && (
        <button type="button" class="etx-link" onClick={() => setAll(!all)}>
          {all
            ? "Show fewer findings"
            : `Show ${count(rest, urgent.length ? "more finding" : "minor finding")}`}
        </button>
      )}
    </header>
  );
}
