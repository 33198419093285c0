// Prints the top class for each image file.
//
//   npm install && npm run generate
//   node infer.js 127.0.0.1:8001 cat.jpg dog.png

import { readFile } from "node:fs/promises";
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { Vision } from "./generated/framelane_proto/v1/vision_pb.js";

const [address, ...paths] = process.argv.slice(2);
const vision = createClient(Vision, createGrpcTransport({ baseUrl: `http://${address}` }));

const files = await Promise.all(paths.map((path) => readFile(path)));
const { results } = await vision.infer(
  { images: files.map((value) => ({ source: { case: "encoded", value } })), outputs: { topK: 1 } },
  { timeoutMs: 30_000 },
);

results.forEach(({ error, predictions }, index) => {
  if (error) {
    console.error(`${paths[index]}: ${error.message}`);
    process.exitCode = 1;
  } else {
    const [{ label, score }] = predictions[0].classes;
    console.log(`${paths[index]}: ${label} ${score.toFixed(4)}`);
  }
});
