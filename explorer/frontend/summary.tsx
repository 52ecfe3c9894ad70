/** The top of the page: the verdict, the claims, the tiles and the findings. */

import { useState } from "preact/hooks";
import { useView } from "./context.ts";
import { FindingCard } from "./finding.tsx";
import { count } from "./format.ts";
import { withCode } from "./highlight.tsx";
import type { Claim, Fact, Stat, Summary } from "./page.ts";

const SHOWN_AT_FIRST = 3;
const CLAIM_MARKS: Record<string, string> = { yes: "✓", no: "✕", unchecked: "?", gaps: "!" };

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

type Open = (stage: string, tab: string) => void;

/** A headline figure, which leads to its table if the page has that. */
function Tile({ stat: [label, value, note, table], open }: { stat: Stat; open: Open }) {
  const { page } = useView();
  const tabs = page.steps.find((each) => each.name === table?.[0])?.tabs;
  const follow = (event: MouseEvent) => {
    const root = (event.currentTarget as Element).closest(".etx")!;
    open(...table!);
    root.querySelector(".etx-panel")!.scrollIntoView({ block: "nearest" });
  };
  return (
    <div>
      <dt>
        {table && tabs?.some((each) => each.name === table[1])
          ? (
            <button type="button" title={`Open ${table.join(", ")}`} onClick={follow}>
              {label}
            </button>
          )
          : label}
      </dt>
      <dd>{value}</dd>
      <dd class="etx-faint">{note}</dd>
    </div>
  );
}

export function Top({ title, summary, open }: { title: string; summary: Summary; open: Open }) {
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
          {summary.stats.map((stat) => <Tile key={stat[0]} stat={stat} open={open} />)}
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
