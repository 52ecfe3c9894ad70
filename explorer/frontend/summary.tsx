/** The top of the page: the verdict, the claims, the tiles and the findings. */

import { useState } from "preact/hooks";
import { Fold } from "./blocks/blocks.tsx";
import { Button } from "./buttons.tsx";
import { useView } from "./context.ts";
import { count } from "./format.ts";
import { highlighted, withCode } from "./highlight.tsx";
import type { Claim, Fact, Finding, Summary } from "./page.ts";

const SHOWN_AT_FIRST = 3;
const CLAIM_MARKS: Record<string, string> = { yes: "✓", no: "✕", unchecked: "?", gaps: "!" };

/** A fix's name, shortened: one that lists modules can be very long, and its code has them all. */
const brief = (fix: string) => fix.length > 60 ? `${fix.slice(0, 59)}…` : fix;

function FindingCard({ finding }: { finding: Finding }) {
  const { select, tries } = useView();
  const { evidence, fix, code, ops } = finding;
  return (
    <li class="etx-finding" data-tone={finding.severity}>
      <div>
        <span class="etx-badge">{finding.severity}</span>
        {withCode(finding.message)}
      </div>
      {finding.source && (
        <code title={finding.where ?? ""}>{highlighted(finding.source, "python")}</code>
      )}
      <div class="etx-faint">
        {finding.cost && `Cost: ${finding.cost}. `}
        {withCode(finding.advice)}
      </div>
      <div class="etx-offers">
        {fix && tries && (
          <Button primary unable={tries.busy} onClick={() => tries.start(fix)}>
            Try it: {brief(fix)}
          </Button>
        )}
        {ops.length > 0 && (
          <button type="button" class="etx-link" onClick={() => select(ops)}>
            Select {count(ops.length, "op")}
          </button>
        )}
        {code && (
          <Fold
            summary={tries ? "The fix as code" : `Fix: ${brief(fix ?? "")}`}
            blocks={[code]}
            height={320}
          />
        )}
        {evidence && (
          <details>
            <summary>Evidence</summary>
            <pre class="etx-mono">{evidence}</pre>
          </details>
        )}
      </div>
    </li>
  );
}

/** The row of claims. Choosing a claim shows its evidence, or why there is none. */
function Claims({ claims, gaps }: { claims: Claim[]; gaps: string[] }) {
  const [chosen, setChosen] = useState<string | null>(null);
  const items = claims.map(({ name, status, detail }) => ({
    name,
    status: status as string,
    label: status === "unchecked" ? `${name}: not checked` : name,
    details: [detail],
  }));
  if (gaps.length) {
    items.push({ name: "gaps", status: "gaps", label: count(gaps.length, "gap"), details: gaps });
  }
  return (
    <div>
      <div class="etx-claims" role="group" aria-label="What was checked">
        {items.map(({ name, status, label, details }) => (
          <button
            key={name}
            type="button"
            data-claim={status}
            title={details[0]}
            aria-label={status === "yes" || status === "no" ? `${name}: ${status}` : label}
            aria-expanded={chosen === name}
            onClick={() => setChosen(chosen === name ? null : name)}
          >
            <i aria-hidden="true">{CLAIM_MARKS[status]}</i>
            {label}
          </button>
        ))}
      </div>
      {items.find(({ name }) => name === chosen)?.details.map((detail) => (
        <p key={detail} class="etx-note etx-evidence">{detail}</p>
      ))}
    </div>
  );
}

/** The device, and what an app needs. */
function Facts({ facts }: { facts: Fact[] }) {
  return (
    <div class="etx-facts">
      {facts.map(({ label, text, stressed }) => (
        <p key={label + text} class={stressed ? "etx-stressed" : "etx-faint"}>
          <b>{label}:</b> {text}
        </p>
      ))}
    </div>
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
      <p class="etx-verdict" data-tone={summary.tone} role="status">{withCode(summary.verdict)}</p>
      {summary.chosen && <p class="etx-faint">{summary.chosen}</p>}
      {summary.claims.length > 0 && <Claims claims={summary.claims} gaps={summary.gaps} />}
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
      {summary.legend && <p class="etx-faint">{summary.legend}</p>}
      {summary.facts?.length > 0 && <Facts facts={summary.facts} />}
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
