"""What `fit --exact` and `check --gpu` ask of a dry boot."""

from dataclasses import replace

from dropgate.checkpoint.companions import read_companions
from dropgate.checkpoint.config import BadConfigError, ModelConfig, reading_config
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checks.config import ConfiguredModel
from dropgate.config.site import EngineChoice, Site
from dropgate.conversion.layout import planned
from dropgate.conversion.obstacles import is_convertible
from dropgate.conversion.recipe import load_recipe
from dropgate.engine.install.environment import choose_engine, whole_version
from dropgate.errors import InputError
from dropgate.fit.plan import Plan, make_plan
from dropgate.fit.setup import Setup
from dropgate.hardware.machine import Machine
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages.exact import exact_plan
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.template.rendering import Rendering

MOST_GPUS = 8


def plan_exactly(setup: Setup, checkpoint: Checkpoint, site: Site, version: str | None) -> tuple[Setup, Plan]:
    engine = choose_engine(EngineChoice(version=whole_version(version)) if version else EngineChoice(), on_cpu=False)
    try:
        with reading_config():
            trusted = ConfiguredModel(
                checkpoint, ModelConfig(checkpoint.config), setup.flags, engine, None, site.allow
            ).trusts_code
    except BadConfigError as error:
        raise InputError(f"{checkpoint.source.name}: config.json does not describe a model: {error}.") from None
    inspection = Inspection(
        checkpoint,
        Rendering(),
        setup.flags,
        setup.model,
        trust_remote_code=trusted,
        companions=read_companions(setup.flags),
    )
    recipe = load_recipe(setup.convert) if setup.convert else None
    recipe = recipe if recipe and is_convertible(checkpoint, recipe) else None
    if setup.convert and setup.model.stored and setup.model.stored.kind != setup.convert:
        return setup, make_plan(setup)  # It cannot be converted, so there is nothing to ask.
    setup, plan, answer = exact_plan(setup, inspection.question(recipe), engine)
    if not (setup.model.sized or setup.measured):
        said = f" {answer.trouble.text}" if answer.trouble else ""
        raise InputError(
            f"Neither dropgate nor {engine} can read the sizes in {checkpoint.source.name}'s config.{said}"
        )
    return setup, plan


def to_become(setup: Setup, checkpoint: Checkpoint, kind: str) -> Setup:
    """Planned for after a conversion to `nvfp4` or `fp8`."""
    model, recipe = setup.model, load_recipe(kind)
    if is_convertible(checkpoint, recipe):
        ignore = recipe.ignoring(checkpoint.tensors, len(model.architecture.layers))
        model = model.converted(planned(checkpoint, recipe, ignore))
    return replace(setup, model=model, convert=kind)


def on_gpu(settings: Settings, gpu: str) -> Settings:
    """As if this machine had a box of those GPUs, and were its own production."""
    gpu = settings.site.catalogue().find(gpu)
    spec = settings.site.catalogue().gpus[gpu]
    machine = Machine(name=gpu, gpu=gpu, spec=spec, cards=MOST_GPUS, nvlink=spec.nvlink_cards > 1)
    slot, site = settings.slot.model_copy(update={"host": None}), settings.site.model_copy(update={"hosts": {}})
    return replace(settings, site=site, slot=slot, machine=machine, engine=settings.gpu_engine, exact=True)
