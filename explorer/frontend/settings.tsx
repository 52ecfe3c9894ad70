/** What the user sets in a block. It is part of the place, and so of a report's address. */

import { type ComponentChildren, createContext } from "preact";
import { useContext } from "preact/hooks";

interface Settings {
  /** The name of the tab that they belong to, with its stage's. */
  view: string;
  values: Record<string, string>;
  change(values: Record<string, string>): void;
  /** Tells a block's settings from those of the tab's other blocks. */
  prefix: string;
}

export const SettingsContext = createContext<Settings | null>(null);
export const useViewName = () => useContext(SettingsContext)!.view;

/** Keeps the settings of the blocks inside apart from others of the same name. */
export function Apart({ name, children }: { name: string; children: ComponentChildren }) {
  const outer = useContext(SettingsContext)!;
  const inner = name ? { ...outer, prefix: `${outer.prefix}${name}.` } : outer;
  return <SettingsContext.Provider value={inner}>{children}</SettingsContext.Provider>;
}

/** Reads and changes this block's settings. One that was not set is empty. */
export function useSettings() {
  const { values, change, prefix } = useContext(SettingsContext)!;
  const get = (name: string) => values[prefix + name] ?? "";
  const set = (changed: Record<string, string>) =>
    change(Object.fromEntries(Object.entries(changed).map(([name, to]) => [prefix + name, to])));
  return [get, set] as const;
}
