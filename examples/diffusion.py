"""Makes a picture with a stock diffusers pipeline, in less memory than its weights take.

    python examples/diffusion.py NAME_OR_FOLDER "a lighthouse at dusk" --budget 2GiB

It needs `pip install ".[diffusers]"`.
"""

import argparse

import torch

import snugfit
from snugfit.integrations.diffusers import from_pretrained

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("pipeline", help="a text-to-image pipeline on the hub, or its folder")
parser.add_argument("prompt")
parser.add_argument("--budget", default="2GiB")
parser.add_argument("--steps", type=int, default=25)
parser.add_argument("--output", default="picture.png")
options = parser.parse_args()

pipe = from_pretrained(options.pipeline)
device = "cuda" if torch.cuda.is_available() else "cpu"
with snugfit.budget(options.budget, pipe, device=device) as scope:
    (picture,) = pipe(options.prompt, num_inference_steps=options.steps).images
picture.save(options.output)
print(snugfit.report(scope))
