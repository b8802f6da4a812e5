"""lm-eval's own command line, with our model registered: lm-eval looks for no plug-ins."""

import importlib.util
import sys


def main() -> None:
    try:
        if importlib.util.find_spec("lm_eval") is None:
            raise ValueError("lm-eval comes with the eval extra: pip install '.[eval]' in a clone.")
        importlib.import_module("hybridserve.evals.harness.model")
        importlib.import_module("lm_eval.__main__").cli_evaluate()
    except (ValueError, OSError) as error:
        print(f"hybridserve: error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
