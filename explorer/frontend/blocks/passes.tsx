/** A stage's list of passes, beside the diff of the chosen one. */

import { useMemo, useRef } from "preact/hooks";
import { type Selection, touches, useView } from "../context.ts";
import { duration } from "../format.ts";
import { List } from "../list.tsx";
import type { Member, Pass, PassError, PassesBlock } from "../page.ts";
import { useSettings } from "../settings.tsx";
import { Diff } from "./diff.tsx";

const INPUT = -1;
const broke = (pass: Pass) => pass.status === "failed" || pass.status === "interrupted";
const skipped = (pass: Pass) => pass.status === "skipped";
const isWrong = (pass: Pass) => pass.error?.status === "wrong";
const didSomething = (pass: Pass) => pass.rows.length > 0 || skipped(pass);
const changes = (pass: Pass, selection: Selection) =>
  pass.rows.some((row) => row[0] !== "=" && touches(selection, row[2]));

const whyNoDiff = (pass: Pass) =>
  skipped(pass)
    ? "This pass was skipped, although ExecuTorch normally runs it."
    : "This pass changed nothing.";

function opening(members: Member[]): Member {
  return members.find((member) => member.passes.some(broke)) ??
    members.find((member) => member.passes.some(isWrong)) ??
    members.find((member) => member.passes.some(didSomething)) ?? members[0];
}

function Counts({ pass }: { pass: Pass }) {
  if (broke(pass) || skipped(pass)) return <b class="etx-minus">{pass.status}</b>;
  const [added, removed, changed] = pass.counts;
  return (
    <span>
      {added > 0 && <b class="etx-plus">+{added}</b>}
      {removed > 0 && <b class="etx-minus">−{removed}</b>}
      {changed > 0 && <b>~{changed}</b>}
      {pass.reordered && <b>reordered</b>}
    </span>
  );
}

function ErrorBar({ error }: { error: PassError | null }) {
  return (
    <span class="etx-pass-error" data-status={error?.status} title={error?.words}>
      {error && <i style={{ width: `${100 * error.height}%` }} />}
      <span>{error?.label}</span>
    </span>
  );
}

export function Passes({ block }: { block: PassesBlock }) {
  const { selection } = useView();
  const members = useMemo(() => block.groups.flatMap((group) => group.members), [block]);
  const [get, set] = useSettings();
  const [filter, all, split] = [get("passes"), !!get("unchanged"), !!get("split")];
  const named = members.find((each) => each.name === get("partition")) ?? opening(members);
  // A selection leads to the partition that holds it, until the user opens another.
  const overruled = useRef<Selection | null>(get("partition") ? selection : null);
  const follows = overruled.current !== selection && !touches(selection, named.ops);
  const member = follows && members.find((each) => touches(selection, each.ops)) || named;
  const group = block.groups.find((each) => each.members.includes(member))!;
  const open = ({ name }: Member, pass = "") => {
    overruled.current = selection;
    set({ partition: name, pass });
  };
  const setPicked = (at: number) => open(member, at === INPUT ? "input" : String(at + 1));
  const numbered = member.passes[Number(get("pass")) - 1] ? Number(get("pass")) - 1 : undefined;
  const picked = member !== named ? undefined : get("pass") === "input" ? INPUT : numbered;

  const { passes } = member;
  const crashed = passes.findIndex(broke);
  const blamed = passes.findIndex(isWrong);
  const replayed = passes.some((each) => each.error);
  const showAll = all || crashed >= 0;
  const listed = [
    INPUT,
    ...passes.keys().filter((at) =>
      (showAll || at === blamed || didSomething(passes[at])) &&
      passes[at].name.toLowerCase().includes(filter.toLowerCase())
    ),
  ];
  const first = useMemo(() => passes.findIndex((pass) => changes(pass, selection)), [member]);
  const current = picked ?? [crashed, blamed, first].find((at) => at >= 0) ?? listed[1] ?? INPUT;
  const pass: Pass | undefined = passes[current];
  const [summary, rest, location] = (pass && block.info[pass.definition]) ?? [];
  const hidden = passes.filter((each) => !didSomething(each)).length;

  const drawPass = (place: number) => {
    const at = listed[place];
    return (
      <div
        class="etx-pass etx-linked"
        role="option"
        aria-selected={at === current}
        onClick={() => setPicked(at)}
      >
        {at === INPUT
          ? (
            <>
              <i>Graph before the passes</i>
              {replayed && <span class="etx-faint etx-pass-heading">error in eager</span>}
            </>
          )
          : (
            <>
              <span title={passes[at].name}>
                {changes(passes[at], selection) && (
                  <i class="etx-dot etx-touched" title="This pass changes the selected ops" />
                )}
                {passes[at].name}
              </span>
              <Counts pass={passes[at]} />
              <span class="etx-faint etx-right">
                {passes[at].status === "between" || skipped(passes[at])
                  ? ""
                  : duration(passes[at].ms)}
              </span>
              {replayed && <ErrorBar error={passes[at].error} />}
            </>
          )}
      </div>
    );
  };
  return (
    <div>
      <div class="etx-tools">
        {members.length > 1 && (
          <select
            aria-label="Group of similar partitions"
            value={block.groups.indexOf(group)}
            onChange={(event) => open(block.groups[Number(event.currentTarget.value)].members[0])}
          >
            {block.groups.map((each, at) => <option key={at} value={at}>{each.label}</option>)}
          </select>
        )}
        {group.members.length > 1 && (
          <select
            aria-label="Partition"
            value={member.name}
            onChange={(event) =>
              open(group.members[event.currentTarget.selectedIndex], get("pass"))}
          >
            {group.members.map((each) => (
              <option key={each.name} value={each.name}>{each.name}</option>
            ))}
          </select>
        )}
        <input
          type="search"
          placeholder="Filter passes"
          aria-label="Filter passes"
          value={filter}
          onInput={(event) => set({ passes: event.currentTarget.value })}
        />
        <label>
          <input
            type="checkbox"
            checked={showAll}
            disabled={crashed >= 0}
            onChange={() => set({ unchanged: all ? "" : "shown" })}
          />
          show {hidden} unchanged
        </label>
        <label>
          <input
            type="checkbox"
            checked={split}
            onChange={() => set({ split: split ? "" : "on" })}
          />
          split view
        </label>
      </div>
      <div class={`etx-passes${split ? " etx-stacked" : ""}`} data-replayed={replayed}>
        <List
          label="Passes in run order"
          count={listed.length}
          rowHeight={26}
          maxHeight={split ? 160 : 460}
          reveal={listed.indexOf(current)}
          onStep={(by) => setPicked(listed[listed.indexOf(current) + by] ?? current)}
          row={drawPass}
        />
        <div>
          <h4>{pass?.name ?? `Graph of ${member.name} before the passes`}</h4>
          {location && <p class="etx-note etx-mono">{location}</p>}
          {summary && <p class="etx-note">{summary}</p>}
          {rest && (
            <details key={pass.definition}>
              <summary>Rest of the docstring</summary>
              <pre class="etx-note etx-mono">{rest}</pre>
            </details>
          )}
          {pass?.error && (
            <p class="etx-note" data-tone={isWrong(pass) ? "error" : "plain"}>{pass.error.words}</p>
          )}
          {pass && broke(pass) && (
            <p class="etx-note">This pass did not finish. Below is its input graph.</p>
          )}
          {pass && !pass.rows.length ? <p class="etx-note">{whyNoDiff(pass)}</p> : (
            <Diff
              key={`${member.name} ${current} ${split}`}
              rows={pass?.rows ?? member.start}
              split={split && !!pass}
            />
          )}
        </div>
      </div>
    </div>
  );
}
