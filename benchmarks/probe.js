// Times the report from inside the page: each action runs until the frame that shows it is painted.
const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
const pause = (ms) => new Promise((done) => setTimeout(done, ms));
const all = (selector) => [...document.querySelectorAll(selector)];

const usable = (async () => {
  while (!document.querySelector(".etx-row")) await painted();
  await painted();
  return performance.now();
})();

globalThis.probe = async () => {
  const usableMs = await usable;
  await globalThis.executorchExplorerPlotly.ready;
  const plotsReadyMs = performance.now();
  await pause(300);

  const actions = { step: [], tab: [], select: [], sort: [], filter: [] };
  let [doing, freeze, slowest] = ["", { ms: 0 }, { ms: 0 }];
  new PerformanceObserver((list) => {
    for (const { duration } of list.getEntries()) if (duration > freeze.ms) freeze = { ms: duration, doing };
  }).observe({ type: "longtask" });
  const time = async (name, action) => {
    const started = performance.now();
    action();
    await painted();
    const ms = performance.now() - started;
    actions[name].push(ms);
    if (ms > slowest.ms) slowest = { ms: Math.round(ms), doing: `${name} in ${doing}` };
    await pause(150);
  };

  for (const step of all(".etx-steps button")) {
    doing = step.dataset.name;
    await time("step", () => step.click());
    for (const tab of all(".etx-tabs button")) {
      doing = `${step.dataset.name}: ${tab.dataset.name}`;
      await time("tab", () => tab.click());
      const [row, search] = [all(".etx-linked")[1], all(".etx-table input[type=search]")[0]];
      if (row) await time("select", () => row.click());
      if (!search) continue;
      await time("sort", () => all(".etx-head button")[1].click());
      search.value = "1";
      await time("filter", () => search.dispatchEvent(new Event("input")));
    }
  }
  const heapMB = performance.memory.usedJSHeapSize / 1e6;
  return { actions, usableMs: Math.round(usableMs), plotsReadyMs: Math.round(plotsReadyMs), slowest, freeze, heapMB };
};
