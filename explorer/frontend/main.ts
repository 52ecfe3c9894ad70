/** The two hosts: `export default` is anywidget's entry, and a report calls on load. */

import { initialize, render } from "./notebook.ts";
import { report } from "./report.ts";

const root = document.getElementById("etx-report");
if (root) report(root);

export default { initialize, render };
