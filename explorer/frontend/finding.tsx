/** A finding's card, and its fix, which the detail pane offers too. */

import { Fold } from "./blocks/blocks.tsx";
import { Button } from "./buttons.tsx";
import { selectionOf, useView } from "./context.ts";
import { count } from "./format.ts";
import { highlighted, withCode } from "./highlight.tsx";
import type { Finding } from "./page.ts";

/** A fix's name, shortened: one that lists modules can be very long, and its code has them all. */
const brief = (fix: string) => fix.length > 60 ? `${fix.slice(0, 59)}…` : fix;

export function Fix({ finding: { fix, code } }: { finding: Finding }) {
  const { tries } = useView();
  if (!fix) return null;
  return (
    <>
      {tries && (
        <Button primary unable={!!tries.whyNot} onClick={() => tries.start(fix)}>
          Try it: {brief(fix)}
        </Button>
      )}
      {tries?.whyNot && <span class="etx-faint">{tries.whyNot}</span>}
      <Fold summary={tries ? "The fix as code" : `Fix: ${brief(fix)}`} blocks={code} height={320} />
    </>
  );
}

export function FindingCard({ finding }: { finding: Finding }) {
  const { go } = useView();
  const { evidence, ops, item, step } = finding;
  const select = () => go({ selection: selectionOf(ops, item ?? undefined), ...step && { step } });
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
        {ops.length > 0 && (
          <button type="button" class="etx-link" onClick={select}>
            Select {count(ops.length, "op")}
          </button>
        )}
        <Fix finding={finding} />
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
