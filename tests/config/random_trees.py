"""Random config trees and command lines, and what the installed Hydra makes of them."""

import warnings

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf, open_dict

# Hydra's tree is laid over Lockstep's defaults, and must hold these to be an experiment.
NEEDED = {"dataset": {"_target_": "a.Data"}, "training": {"max_epochs": 1}}
GROUPS = ["model", "model/encoder", "optimizer", "training", "paths", "experiment", "debug", "extra", "callbacks"]
OPTIONS = ["one", "two", "three"]


class Tree:
    def __init__(self, random):
        self.random, self.files = random, {}
        for group in GROUPS:
            for option in OPTIONS:
                getattr(self, "_" + group.rpartition("/")[2])(f"{group}/{option}", option)
        self._primary()

    def write(self, folder):
        for name, (header, content) in self.files.items():
            path = folder / f"{name}.yaml"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"# @package {header}\n" * bool(header) + yaml.safe_dump(content, sort_keys=False))

    def command(self):
        pick, number = self._option, self.random.randrange(100, 200)
        words = [
            *(f"{prefix}{group}={pick()}" for group in GROUPS for prefix in ("", "", "+")),
            *(f"~{group}" for group in ("debug", "extra", "experiment", "model/encoder", "training")),
            *(f"{prefix}{key}={number}" for key in ("model.a", "optimizer.b", "width") for prefix in ("", "+", "++")),
            *("~model.a", "~optimizer.b", "~paths.a", f"++training.seed={number}", f"++model.encoder.c={number}"),
            *(f"+model/encoder@model.other={pick()}", f"model/encoder@model.other={pick()}", "extra=[one,two]"),
            *(
                "+callbacks=[two,three]",
                "debug=absent",
                "extra=stored",
                "+extra=stored",
                "++model.b=[1,2]",
                "++model.c={x:1}",
                "hydra.job.name=named",
            ),
        ]
        chosen = self.random.sample(words, self.random.randrange(4))
        return list({word.lstrip("+~").partition("=")[0]: word for word in chosen}.values())

    def _option(self):
        return self.random.choice(OPTIONS)

    def _some(self, items, chance=0.5):
        return [item for item in items if self.random.random() < chance]

    def _values(self):
        rare = [
            "${width}",
            "${paths.root}/x",
            "${hydra:job.name}",
            "${twice:${width}}",
            "${hydra:runtime.choices.model}",
            [1, 2],
            None,
        ]
        draw = self.random
        return {key: draw.choice(rare) if draw.random() < 0.2 else draw.randrange(100) for key in self._some("abc")}

    def _add(self, name, content, defaults=(), overrides=(), header=None):
        defaults = list(defaults)
        if self.random.random() < 0.5:
            defaults.insert(self.random.randrange(len(defaults) + 1), "_self_")
        self.files[name] = header, ({"defaults": [*defaults, *overrides]} if defaults or overrides else {}) | content

    def _model(self, name, option):
        defaults = self._some([{"encoder": self._option()}, {"encoder@other": self._option()}, {"optional x": "y"}])
        self._add(name, {"_target_": f"model.{option}", **self._values()}, defaults)

    def _encoder(self, name, option):
        self._add(name, {"_target_": f"encoder.{option}", **self._values()})

    def _optimizer(self, name, option):
        if option == "three":
            self._add(name, self._values(), ["one"])
        else:
            self._add(name, {"_target_": f"optimizer.{option}", **self._values()})

    def _training(self, name, option):
        self._add(name, {key: self.random.randrange(1, 9) for key in self._some(["seed", "batch_size", "clip_norm"])})

    def _paths(self, name, option):
        self._add(name, {"root": self.random.choice([option, "${hydra:runtime.cwd}"]), "a": 1})

    def _callbacks(self, name, option):
        self._add(name, {option: {"_target_": f"callback.{option}", **self._values()}})

    def _body(self):
        parts = {"model": self._values(), "optimizer": self._values(), "training": {"seed": self.random.randrange(9)}}
        return dict(self._some([*parts.items(), ("width", self.random.randrange(9))]))

    def _experiment(self, name, option):
        groups = self._some(["model", "optimizer", "training", "model/encoder", "callbacks"], 0.25)
        self._add(name, self._body(), [], [{f"override /{group}": self._option()} for group in groups], "_global_")

    def _debug(self, name, option):
        self._add(name, self._body(), ["one"] * (option == "three"), header="_global_")

    def _extra(self, name, option):
        self._add(name, self._values(), header="model.extra")

    def _primary(self):
        defaults = [{group: self._option()} for group in ("model", "optimizer", "paths")]
        defaults += self._some([{"training": self._option()}, {"callbacks": self.random.choice(["one", OPTIONS[:2]])}])
        defaults += self._some(
            [{"extra": self.random.choice(["one", "${model}", OPTIONS[1:]])}, {"optional debug/x": "y"}]
        )
        defaults += [{group: self.random.choice([None, self._option()])} for group in self._some(GROUPS[5:7], 0.8)]
        body = self._body()
        body |= {"width": 8, "training": body.get("training", {}) | NEEDED["training"]}
        body["dataset"] = NEEDED["dataset"] | {"width": "${width}", "root": "${paths.root}"}
        body |= dict(self._some([("hydra", {"job": {"name": "own"}, "run": {"dir": "out/${width}"}})]))
        if self.random.random() < 0.6:
            self._add("config", body, defaults)
        else:
            self._add("base", body, defaults)
            groups = self._some(["model", "optimizer", "paths", "model/encoder", "extra", "callbacks"], 0.25)
            self._add("config", self._body(), ["base"], [{f"override {group}": self._option()} for group in groups])


def by_hydra(folder, words):
    """The resolved config and `hydra.run.dir`, or None where Hydra refuses."""
    try:
        with warnings.catch_warnings(), initialize_config_dir(str(folder), job_name="train", version_base=None):
            warnings.simplefilter("ignore")
            config = compose("config", words, return_hydra_config=True)
            HydraConfig.instance().set_config(config)
            run_dir = config.hydra.run.dir
            with open_dict(config):
                del config["hydra"]
            return OmegaConf.to_container(config, resolve=True, throw_on_missing=True), run_dir
    except Exception:
        return None
    finally:
        HydraConfig.instance().cfg = None
