"""The tuned.yaml of a tuning run."""

from omegaconf import OmegaConf

from dlprof.config import recipe
from dlprof.records import schema
from dlprof.records.files import drafted
from dlprof.records.run import Run

TUNED_FILE = "tuned.yaml"


def write_experiment(run: Run) -> None:
    """Whole, so that it does not depend on the groups' defaults. The copy is where Hydra looks."""
    for record in run.select(schema.Recommendation):
        config = run.header["config"]
        step_time = config["workload"]["step_time"]
        if (size := record["changes"].get("loader.batch_size")) and not isinstance(step_time, list):
            step_time *= size / config["loader"]["batch_size"]
        workload = {"_target_": "dlprof.workloads.data.Data", "step_time": step_time}
        tuned = recipe.editable(
            config, run.header["links"], record["changes"] | {"workload": workload}
        )
        for key in recipe.withheld_keys(tuned):
            OmegaConf.update(tuned, key, "???")
        content = recipe.as_yaml(tuned, [{f"override /{group}": None} for group in recipe.GROUPS])
        (run.directory / "experiment").mkdir(exist_ok=True)
        for folder in (run.directory, run.directory / "experiment"):
            with drafted(folder / TUNED_FILE) as draft:
                draft.write_text(content, encoding="utf-8")
