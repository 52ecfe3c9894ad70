import type { ComponentChildren } from "preact";

interface Props {
  children: ComponentChildren;
  onClick(): void;
  label?: string;
  primary?: boolean;
  /** Unlike a disabled button, this one keeps the focus. */
  unable?: boolean;
}

export function Button({ children, onClick, label, primary, unable }: Props) {
  return (
    <button
      type="button"
      class={primary ? "etx-button etx-primary" : "etx-button"}
      aria-label={label}
      aria-disabled={unable}
      onClick={() => unable || onClick()}
    >
      {children}
    </button>
  );
}

/** Previous and Next buttons, which wrap around. Nothing is drawn for a single item. */
export function Arrows(
  { noun, at, of, go }: { noun: string; at: number; of: number; go(at: number): void },
) {
  if (of < 2) return null;
  return (
    <>
      <Button label={`Previous ${noun}`} onClick={() => go((at + of - 1) % of)}>‹</Button>
      <Button label={`Next ${noun}`} onClick={() => go((at + 1) % of)}>›</Button>
    </>
  );
}
