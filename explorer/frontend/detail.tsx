/** The selected op: its source line, and what each stage did with it. */

import { useRef, useState } from "preact/hooks";
import { Arrows } from "./buttons.tsx";
import { colourOf, opAt, timeOf, useView } from "./context.ts";
import { useDock } from "./dock.ts";
import { Fix } from "./finding.tsx";
import { count, duration } from "./format.ts";
import { highlighted, withCode } from "./highlight.tsx";
import type { Op, Ops } from "./page.ts";

const AROUND = [-2, -1, 0, 1, 2];
const HINT =
  "Select a row, a source line or a point in a plot to see that op's source and what each stage did with it.";

function Excerpt({ op }: { op: Op }) {
  const { page } = useView();
  const [depth, setDepth] = useState(op.frames.length - 1);
  if (depth < 0) {
    const why = op.module ? " outside torch, so only its module is known" : "";
    return <p class="etx-note">This op has no source line{why}.</p>;
  }
  const [file, line] = op.frames[depth];
  const { lines, path } = page.files[file];
  const numbers = AROUND.map((step) => line + step).filter((number) => lines[number]?.trim());
  const indent = Math.min(...numbers.map((number) => lines[number].search(/\S/)));
  return (
    <div>
      <select
        aria-label="Stack frame"
        title={path}
        value={depth}
        onChange={(event) => setDepth(Number(event.currentTarget.value))}
      >
        {op.frames.map(([each, number], at) => (
          <option key={at} value={at}>{page.files[each].name}:{number}</option>
        )).reverse()}
      </select>
      {numbers.length > 0 && (
        <div class="etx-excerpt" tabIndex={0}>
          {numbers.map((number) => (
            <div key={number} class="etx-line" aria-selected={number === line}>
              <span class="etx-number">{number}</span>
              <span>{highlighted(lines[number].slice(indent), "python")}</span>
            </div>
          ))}
        </div>
      )}
    </div>
  );
}

export function Detail() {
  const { page, selection, select } = useView();
  const pane = useRef<HTMLElement>(null);
  const ids = selection.ops.filter((id) => opAt(page, id));
  useDock(pane, selection);
  // The clicked button is removed with the old selection, so the pane takes the focus first.
  const replace = (ops: Ops) => {
    pane.current!.focus({ preventScroll: true });
    select(ops);
  };
  return (
    <aside
      ref={pane}
      class={ids.length ? "etx-detail etx-filled" : "etx-detail etx-faint"}
      aria-label="Selection"
      tabIndex={-1}
    >
      {ids.length ? <Selected ids={ids} select={replace} /> : HINT}
    </aside>
  );
}

/** What the findings about an op advise, each with its fix. */
function Advice({ id }: { id: number }) {
  const { page } = useView();
  const about = (page.summary ?? page).findings.filter((each) => each.ops.includes(id));
  return (
    <>
      {about.filter((each) => each.advice).map((finding) => (
        <div key={finding.message}>
          <dt title={finding.message}>{finding.fix ? "fix" : "advice"}</dt>
          <dd>
            {withCode(finding.advice)}
            <div class="etx-offers">
              <Fix finding={finding} />
            </div>
          </dd>
        </div>
      ))}
    </>
  );
}

function Selected({ ids, select }: { ids: Ops; select(ops: Ops): void }) {
  const view = useView();
  const { page, selection } = view;
  const [cursor, setCursor] = useState<[Ops, number]>([selection.ops, 0]);
  const at = cursor[0] === selection.ops ? cursor[1] % ids.length : 0;
  const op = opAt(page, ids[at])!;
  const total = timeOf(view, ids);
  const step = page.timedSteps[view.step];
  const inAll = total ? `, ${duration(total)} in all${step ? ` in ${step}` : ""}` : "";
  const [file, line] = op.frames.at(-1) ?? [];
  return (
    <>
      <div class="etx-tools">
        <h3>
          <i class="etx-dot" style={{ background: colourOf(page, op.place) }} />
          {op.op}{" "}
          <span class="etx-faint">
            {ids[at] < page.opCount ? `#${ids[at]}` : "only in run a"}
            {op.place && ` · ${op.place}`}
          </span>
        </h3>
        {file !== undefined && <span class="etx-faint">{page.files[file].name}:{line}</span>}
        <Arrows noun="op" at={at} of={ids.length} go={(next) => setCursor([selection.ops, next])} />
        {ids.length > 1 && (
          <span class="etx-faint">{at + 1} of {count(ids.length, "op")}{inAll}</span>
        )}
        <button type="button" class="etx-link etx-count" onClick={() => select([])}>Clear</button>
      </div>
      <div class="etx-detail-body">
        <div>
          {op.module && <p class="etx-note">in {op.module}</p>}
          <p class="etx-note etx-mono">{op.call}</p>
          <Excerpt key={ids[at]} op={op} />
        </div>
        <dl class="etx-story">
          <Advice id={ids[at]} />
          {op.story.map(([stage, text, cause], line) => (
            <div key={line}>
              <dt>{stage === op.story[line - 1]?.[0] ? "" : stage}</dt>
              <dd>
                {text} {cause !== undefined && (
                  <button
                    type="button"
                    class="etx-link"
                    onClick={() => select([cause])}
                  >
                    Go to the cause
                  </button>
                )}
              </dd>
            </div>
          ))}
        </dl>
      </div>
    </>
  );
}
