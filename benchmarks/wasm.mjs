// The timing half of wasm.py, which gives it the task as JSON on standard input.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

const task = JSON.parse(readFileSync(0));
const images = Float32Array.from(task.images);
const TURNS = 21;

async function gorgo() {
  const run = await (await import(task.module)).load();
  return (data) => run({ x: { data, shape: [data.length / 64, 64] } })[0].data;
}

async function tensorflow() {
  const require = createRequire(join(task.packages, "package.json"));
  const tf = require("@tensorflow/tfjs-core");
  require("@tensorflow/tfjs-backend-wasm").setThreadsCount(1);
  tf.enableProdMode();
  if (!(await tf.setBackend("wasm")) || !(await tf.env().getAsync("WASM_HAS_SIMD_SUPPORT"))) {
    throw new Error("TensorFlow.js cannot use its WASM backend with SIMD.");
  }
  const [w1, b1, w2, b2] = ["w1", "b1", "w2", "b2"].map((name) => tf.tensor(task.weights[name]));
  const layer = (a, b, bias) => tf.fused.matMul({ a, b, bias });
  return (data) =>
    tf.tidy(() => {
      const x = tf.tensor2d(data, [data.length / 64, 64]);
      return tf.softmax(layer(tf.tanh(layer(x, w1, b1)), w2, b2)).dataSync();
    });
}

/** The microseconds that a call takes, on average over some milliseconds. */
function timed(call, milliseconds) {
  const start = performance.now();
  let calls = 0;
  for (let count = 1; performance.now() - start < milliseconds; count *= 2) {
    for (let i = 0; i < count; i++, calls++) call();
  }
  return (1000 * (performance.now() - start)) / calls;
}

const systems = [];
const loading = [];
for (const prepare of [gorgo, tensorflow]) {
  const start = performance.now();
  const predict = await prepare();
  predict(images.subarray(0, 64));
  loading.push(performance.now() - start);
  const found = predict(images);
  if (!task.expected.every((value, i) => Math.abs(value - found[i]) < 1e-5)) {
    throw new Error(`${prepare.name} gives other probabilities than Python.`);
  }
  systems.push(predict);
}

const rows = [["Load and first call, ms", loading]];
for (const batch of task.batches) {
  const data = images.slice(0, 64 * batch);
  const turns = Array.from({ length: TURNS }, () =>
    systems.map((predict) => timed(() => predict(data), (1000 * task.seconds) / TURNS)),
  );
  const median = (i) => turns.map((turn) => turn[i]).sort((a, b) => a - b)[TURNS >> 1];
  rows.push([`A batch of ${batch}, microseconds`, [median(0), median(1)]]);
}
console.log(JSON.stringify({ node: process.version, rows }));
