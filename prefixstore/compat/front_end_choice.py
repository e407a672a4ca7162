"""A program that takes vLLM's command line, and prints which front end vLLM would choose for it.

Under VLLM_USE_RUST_FRONTEND=auto, that depends on the model, the arguments and the plug-ins.
"""

from vllm import envs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

if __name__ == "__main__":
    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    command.validate(parser.parse_args())  # which writes the choice into the environment
    print("rust" if envs.VLLM_USE_RUST_FRONTEND else "python")
