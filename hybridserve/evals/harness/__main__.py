"""Runs lm-eval's command line with our model registered, since lm-eval does not look for plug-ins."""

import importlib.util
import sys

from hybridserve.evals.harness import passwords


def main() -> None:
    try:
        if importlib.util.find_spec("lm_eval") is None:
            raise ValueError("lm-eval comes with the eval extra: pip install '.[eval]' in a clone.")
        importlib.import_module("hybridserve.evals.harness.model")
        _run_lm_eval()
    except (ValueError, OSError) as error:
        print(f"hybridserve: error: {passwords.cut_short(str(error))}", file=sys.stderr)
        sys.exit(2)


def _run_lm_eval() -> None:
    """Hides passwords first, because lm-eval prints and saves its arguments in many places."""
    config = importlib.import_module("lm_eval.config.evaluate_config").EvaluatorConfig
    load_yaml = config.load_yaml_config
    config.load_yaml_config = staticmethod(lambda path: passwords.hide_in(load_yaml(path)))
    sys.argv = [passwords.hidden_in_text(argument) for argument in sys.argv]
    importlib.import_module("lm_eval.__main__").cli_evaluate()


if __name__ == "__main__":
    main()
