/** Lays out a graph off the page's thread. */

import { Graph, layout } from "@dagrejs/dagre";

export interface Request {
  sizes: [number, number][];
  edges: [number, number][];
}

export interface Point {
  x: number;
  y: number;
}

export interface Layout {
  width: number;
  height: number;
  centres: Point[];
  paths: Point[][];
}

addEventListener("message", ({ data }: MessageEvent<Request>) => {
  const graph = new Graph();
  graph.setGraph({ ranksep: 18, nodesep: 18, edgesep: 8 });
  data.sizes.forEach(([width, height], at) => graph.setNode(String(at), { width, height }));
  data.edges.forEach(([from, to]) => graph.setEdge(String(from), String(to), {}));
  layout(graph);
  const result: Layout = {
    width: graph.graph().width,
    height: graph.graph().height,
    centres: data.sizes.map((_, at) => graph.node(String(at))),
    paths: data.edges.map(([from, to]) => graph.edge(String(from), String(to)).points),
  };
  postMessage(result);
});
