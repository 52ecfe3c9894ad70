/** Syntax colours as elements, so that no text is ever parsed as HTML. */

// @ts-types="@types/prismjs"
import Prism from "prismjs";
import "prismjs/components/prism-c.js";
import "prismjs/components/prism-cpp.js";
import "prismjs/components/prism-python.js";
import type { ComponentChildren } from "preact";

// Otherwise Prism restyles every code block of the notebook.
Prism.manual = true;
const LONGEST_COLOURED = 2000;

function draw(tokens: Prism.TokenStream): ComponentChildren {
  if (typeof tokens === "string") return tokens;
  if (Array.isArray(tokens)) return tokens.map(draw);
  return <span class={`etx-token-${tokens.type}`}>{draw(tokens.content)}</span>;
}

export function highlighted(text: string, language: string): ComponentChildren {
  const known = language === "python" || language === "cpp";
  if (!known || text.length > LONGEST_COLOURED) return text;
  return draw(Prism.tokenize(text, Prism.languages[language]));
}

/** Prose in which `this` is code. */
export const withCode = (text: string) =>
  text.split(/`([^`\n]+)`/).map((part, at) => at % 2 ? <code key={at}>{part}</code> : part);
