"""Runs in an engine's environment: vLLM's own parser on each command line of standard input. Prints the refused."""

import json
import sys

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

if vllm.platforms.current_platform.is_unspecified():  # A CUDA build with no GPU; its parser asks for a device.
    vllm.platforms.current_platform = CpuPlatform()

from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, refused = make_arg_parser(FlexibleArgumentParser()), []
for words in json.load(sys.stdin):
    try:
        validate_parsed_serve_args(parser.parse_args(words))
    except (SystemExit, Exception):
        refused.append(words)
print(json.dumps(refused))
