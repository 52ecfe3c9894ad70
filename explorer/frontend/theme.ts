import { useEffect, useState } from "preact/hooks";

const prefersDark = () => matchMedia("(prefers-color-scheme: dark)");

/** Jupyter, Voila and VS Code each mark the body; a report follows the system. */
function isDark(): boolean {
  const { dataset, classList } = document.body;
  if (dataset.jpThemeLight) return dataset.jpThemeLight === "false";
  if (dataset.vscodeThemeKind) return !dataset.vscodeThemeKind.includes("light");
  if (classList.contains("theme-dark")) return true;
  return !classList.contains("theme-light") && prefersDark().matches;
}

export function useDark(): boolean {
  const [dark, setDark] = useState(isDark);
  useEffect(() => {
    const update = () => setDark(isDark());
    const observer = new MutationObserver(update);
    const query = prefersDark();
    observer.observe(document.body, { attributes: true });
    query.addEventListener("change", update);
    return () => {
      observer.disconnect();
      query.removeEventListener("change", update);
    };
  }, []);
  return dark;
}
