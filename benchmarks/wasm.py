"""The digits network as gorgo's WebAssembly module, against TensorFlow.js's WASM backend, in Node.

    wasm.py [--seconds S] [--packages FOLDER]

Both run on one thread, with SIMD, from a typed array to a typed array. npm installs TensorFlow.js
into the folder for packages. Its size is that of the published bundles, with no tree shaking.
"""

import argparse
import gzip
import json
import runpy
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import gorgo as gg

HERE = Path(__file__).absolute().parent
VERSION = "4.22.0"
BUNDLES = [
    "tfjs-core/dist/tf-core.min.js",
    "tfjs-backend-wasm/dist/tf-backend-wasm.min.js",
    "tfjs-backend-wasm/dist/tfjs-backend-wasm-simd.wasm",
]
BATCHES = [1, 32, 1797]


def install(folder):
    folder.mkdir(parents=True, exist_ok=True)
    packages = [f"@tensorflow/tfjs-{part}@{VERSION}" for part in ("core", "backend-wasm")]
    options = ["--prefix", folder, "--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(["npm", "install", *options, *packages], check=True)
    return [folder / "node_modules" / "@tensorflow" / bundle for bundle in BUNDLES]


def sizes(contents):
    return f"{sum(map(len, contents)):,} ({sum(len(gzip.compress(c)) for c in contents):,})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=2, help="for each system and batch")
    parser.add_argument("--packages", type=Path, default=HERE.parent / "build" / "tfjs")
    options = parser.parse_args()
    packages = options.packages.absolute()
    bundles = install(packages)
    predict, _ = runpy.run_path(str(HERE.parent / "examples" / "digit_page.py"))["trained"](20)
    weights = {name: param.value for name, param in predict.params.items()}
    images = (load_digits().data / 16).astype("float32")

    with tempfile.TemporaryDirectory() as folder:
        ours = [path.read_bytes() for path in gg.export(predict, folder, "wasm")]
        task = {
            "module": Path(folder, "model.mjs").as_uri(),
            "packages": str(packages),
            "weights": {name: value.tolist() for name, value in weights.items()},
            "images": images.ravel().tolist(),
            "expected": predict(images)["probabilities"].ravel().tolist(),
            "batches": BATCHES,
            "seconds": options.seconds,
        }
        command = ["node", HERE / "wasm.mjs"]
        report = json.loads(subprocess.check_output(command, input=json.dumps(task).encode()))

    stored = np.concatenate([value.ravel() for value in weights.values()]).tobytes()
    theirs = [*(path.read_bytes() for path in bundles), stored]
    print(f"Node {report['node']}; the weights are {len(stored):,} of the bytes.\n")
    print(f"| | gorgo | TensorFlow.js {VERSION} |\n|---|---:|---:|")
    print(f"| Bytes to download (gzipped) | {sizes(ours)} | {sizes(theirs)} |")
    print(f"| Of those, the .wasm file | {sizes(ours[:1])} | {sizes(theirs[2:3])} |")
    for label, (first, second) in report["rows"]:
        print(f"| {label} | {first:,.1f} | {second:,.1f} |")


if __name__ == "__main__":
    main()
