/** The order of execution, coloured by backend. A canvas, since a model may have thousands of runs. */

import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { colourOf, useView } from "../context.ts";
import { count } from "../format.ts";
import type { StripBlock } from "../page.ts";

const PIXELS = 2400;

export function Strip({ block }: { block: StripBlock }) {
  const { page, selection, select } = useView();
  const canvas = useRef<HTMLCanvasElement>(null);
  const [hovered, setHovered] = useState(-1);
  const runOf = useMemo(() => block.runs.flatMap(([, , ops], run) => ops.map(() => run)), [block]);
  const order = useMemo(() => block.runs.flatMap(([, , ops]) => ops), [block]);
  const backends = useMemo(() => [...new Set(block.runs.map(([backend]) => backend))], [block]);

  useEffect(() => {
    const paint = canvas.current!.getContext("2d")!;
    const scale = PIXELS / order.length;
    let start = 0;
    paint.clearRect(0, 0, PIXELS, 26);
    for (const [backend, , ops] of block.runs) {
      const width = ops.length * scale;
      paint.fillStyle = colourOf(page, backend);
      paint.fillRect(start, 0, width > 8 ? width - 2 : width, 20);
      start += width;
    }
    paint.fillStyle = getComputedStyle(canvas.current!).color;
    order.forEach((op, at) =>
      selection.set.has(op) && paint.fillRect(at * scale, 22, Math.max(scale, 5), 4)
    );
  });

  const runAt = (event: MouseEvent) =>
    runOf[Math.floor(event.offsetX / canvas.current!.clientWidth * order.length)] ?? -1;
  const choose = (run: number) => block.runs[run] && select(block.runs[run][2]);
  const onKeyDown = (event: KeyboardEvent) => {
    const by = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (by) choose((runOf[order.indexOf(selection.ops[0])] ?? -1) + by);
  };
  const run = block.runs[hovered];
  return (
    <div class="etx-strip">
      <div class="etx-tools">
        <h4>{block.title}</h4>
        {backends.map((backend) => (
          <span key={backend}>
            <i class="etx-dot" style={{ background: colourOf(page, backend) }} />
            {backend ?? "not tagged"}
          </span>
        ))}
        <span class="etx-faint etx-count">
          {run ? `${run[1]}, ${count(run[2].length, "op")}` : "each op has the same width"}
        </span>
      </div>
      <canvas
        ref={canvas}
        width={PIXELS}
        height={26}
        tabIndex={0}
        aria-label={`${block.title}. The left and right arrows select each run of ops.`}
        onMouseMove={(event) => setHovered(runAt(event))}
        onMouseLeave={() => setHovered(-1)}
        onClick={(event) => choose(runAt(event))}
        onKeyDown={onKeyDown}
      />
    </div>
  );
}
