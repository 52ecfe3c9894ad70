import type { ComponentChildren } from "preact";

interface Props {
  class: string;
  label: string;
  names: string[];
  current: string;
  onChoose(name: string): void;
  draw?(index: number): ComponentChildren;
}

/** A row of tabs, moved through with the arrow keys. */
export function Tabs({ names, current, onChoose, ...props }: Props) {
  const onKeyDown = (event: KeyboardEvent) => {
    const at = names.indexOf(current);
    const moves: Record<string, number> = {
      ArrowRight: at + 1,
      ArrowLeft: at - 1,
      Home: 0,
      End: -1,
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    const next = (moves[event.key] + names.length) % names.length;
    onChoose(names[next]);
    ((event.currentTarget as HTMLElement).children[next] as HTMLElement).focus();
  };
  return (
    <div class={props.class} role="tablist" aria-label={props.label} onKeyDown={onKeyDown}>
      {names.map((name, index) => (
        <button
          key={name}
          type="button"
          role="tab"
          data-name={name}
          aria-selected={name === current}
          tabIndex={name === current ? 0 : -1}
          onClick={() => onChoose(name)}
        >
          {props.draw?.(index) ?? name}
        </button>
      ))}
    </div>
  );
}
