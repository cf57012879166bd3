"""A trainer's settings: read from the plans, and held to those of the runs in its results folder."""

from collections.abc import Collection, Iterable
from copy import deepcopy
from pathlib import Path
from typing import ClassVar

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext import hardware
from nnunet_ext.checkpoint_paths import FINAL, list_checkpoints
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, explaining_full_disk, read_json
from nnunet_ext.plugin import ddp, versions
from nnunet_ext.plugin import training as plugin
from nnunet_ext.plugin.logger import defer_external_loggers
from nnunet_ext.settings import changes
from nnunet_ext.settings.common import FORMAT, NEW_MODEL_DEFAULTS, Settings
from nnunet_ext.settings.editing import configure_model
from nnunet_ext.settings.plans import SECTION, inherited, resolved_settings, update_section
from nnunet_ext.training.budget import Budget
from nnunet_ext.training.results import Results
from nnunet_ext.training.sync_batch_norm import synchronize_batch_norms

# nnU-Net's attributes, which a subclass may set in `__init__`, by the key of their setting.
ATTRIBUTES = {
    "epochs": "num_epochs",
    "iterations_per_epoch": "num_iterations_per_epoch",
    "validation_iterations": "num_val_iterations_per_epoch",
    "learning_rate": "initial_lr",
    "weight_decay": "weight_decay",
    "foreground_fraction": "oversample_foreground_percent",
    "deep_supervision": "enable_deep_supervision",
}


class _UnsetEpochCount(int):
    """Distinguishes the plans' `num_epochs` from an equal value of a subclass, which may extend a run."""


class Planned(nnUNetTrainer):
    settings_class: ClassVar[type[Settings]]
    budget: Budget
    global_rank: int

    # nnU-Net looks these parameters up by name, so the signature must stay its own.
    def __init__(
        self,
        plans: Json,
        configuration: str,
        fold: int | str,
        dataset_json: Json,
        device: torch.device = torch.device("cuda"),  # noqa: B008
    ) -> None:
        inherited(plans, configuration)  # names an unknown configuration
        if device.type == "cuda" and not torch.cuda.is_available():
            raise UserError("torch finds no CUDA device. Add -device cpu, or see `nnunet-ext doctor`.")
        self.continue_requested = plans.setdefault("continue_training", False)
        # The plans in a copied directory still name the original dataset.
        self._dataset_name = plans["dataset_name"] = plugin.get_requested_dataset() or plans["dataset_name"]
        with (
            explaining_full_disk("nnUNet_results"),
            defer_external_loggers(),
            ddp.construct_rank(self, device),
        ):
            super().__init__(plans, configuration, fold, dataset_json, device)
        self.results = Results(Path(self.output_folder))
        self.resumed_from: Path | None = None
        self.raised_budgets: Json = {}
        self._requested_plans = deepcopy(plans)
        self._adopt(plans, NEW_MODEL_DEFAULTS)
        self.num_epochs: int = _UnsetEpochCount(self.settings.epochs)
        if self.device.type == "cpu":
            hardware.prepare_cpu()

    @property
    def resumed(self) -> bool:
        return self.resumed_from is not None

    def _adopt(self, plans: Json, defaults: Json | None = None) -> None:
        """Makes these the plans that we train by and save, with every setting written out."""
        name = self.configuration_name
        configuration = deepcopy(PlansManager(plans).get_configuration(name).configuration)
        configuration[SECTION] = (defaults or {}) | configuration.get(SECTION, {})
        self.settings = resolved_settings(configuration, self.settings_class, self.dataset_json)
        self._set_plans(plans)
        self.preprocessed_dataset_folder = str(
            Path(self.preprocessed_dataset_folder_base, self.configuration_manager.data_identifier)
        )
        for key, attribute in ATTRIBUTES.items():
            setattr(self, attribute, getattr(self.settings, key, False))
        self.dtype = hardware.compute_dtype(self.settings.precision, self.device)
        self.grad_scaler = torch.GradScaler("cuda") if self.dtype == torch.float16 else None

    def _set_plans(self, plans: Json) -> None:
        plans, name = deepcopy(plans), self.configuration_name
        plans["configurations"][name][SECTION] = self.settings.model_dump(mode="json")
        plans |= {"dataset_name": self._dataset_name, SECTION: {"format": FORMAT, "configuration": name}}
        self.my_init_kwargs["plans"] = plans
        self.plans_manager = PlansManager(plans)
        self.configuration_manager = self.plans_manager.get_configuration(name)
        self._adopted_configuration = deepcopy(self.configuration_manager.configuration)

    def _apply_subclass_changes(self) -> None:
        """Moves what a subclass changed after `__init__` into the plans, which all folds share and store."""
        adopted, name = self._adopted_configuration, self.configuration_name
        entries = changes.find_changed_entries(adopted, self.configuration_manager.configuration)
        section = changes.find_changed_entries(adopted[SECTION], self.settings.model_dump(mode="json"))
        for key, attribute in ATTRIBUTES.items():
            if (value := getattr(self, attribute)) != adopted[SECTION].get(key, False):
                section[key] = value
        if not isinstance(self.num_epochs, _UnsetEpochCount):
            section["epochs"] = self.num_epochs
        if entries or section:
            self._requested_plans["configurations"][name] |= entries
            self._requested_plans = update_section(self._requested_plans, name, section)
            self._adopt(self._requested_plans, NEW_MODEL_DEFAULTS)

    def initialize(self) -> None:
        if not self.resumed:
            self._apply_subclass_changes()
            if shared := self._plans_of_other_folds():
                self._adopt(shared)
        if not Path(self.preprocessed_dataset_folder).is_dir():
            raise UserError(
                f"{self.preprocessed_dataset_folder} does not exist. Run nnUNetv2_preprocess with "
                f"-plans_name {self.plans_manager.plans_name} -c {self.configuration_name}."
            )
        batch_size, rank_count = self.configuration_manager.batch_size, ddp.get_world_size()
        if batch_size < rank_count:
            raise UserError(
                f"batch_size={batch_size} leaves some of the {rank_count} ranks without a sample. Start "
                f"fewer ranks, or run `nnunet-ext configure` with --set batch_size={rank_count}."
            )
        min_samples = self.settings.local_batch_norm_samples
        is_local = min_samples is not None and batch_size // rank_count >= min_samples
        with ddp.configure_wrapping(self.device, local_batch_norm=is_local):
            super().initialize()
        if self.is_ddp and self.device.type == "cpu" and not is_local:
            synchronize_batch_norms(self.network)

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        ddp.run_on_first_rank(self._claim_fold)
        with plugin.atomic_json() if self.global_rank == 0 else plugin.skip_writes():
            super().on_train_start()
        self.store_mirror_axes(self.inference_allowed_mirroring_axes or ())

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        if self.global_rank == 0:
            self.logger.start_external_loggers(resume=True)
        super().perform_actual_validation(save_probabilities)

    def store_mirror_axes(self, axes: Iterable[int]) -> None:
        """Prediction reads `mirror_axes` from the plans, while a subclass sets nnU-Net's attribute."""
        if (update := {"mirror_axes": tuple(map(int, axes))}) == {"mirror_axes": self.settings.mirror_axes}:
            return
        self.settings = self.settings.model_copy(update=update)
        self._set_plans(self.plans_manager.plans)
        if self.global_rank == 0 and self.results.stored_plans():
            with self.results.turn:
                configure_model(self.results.model, update)

    def _claim_fold(self) -> None:
        with self.results.turn:
            self.results.lock()
            if self.resumed_from is None:
                if self.continue_requested and (unread := list_checkpoints(self.results.fold)):
                    raise UserError(
                        f"--c did not load {unread[0]}: nnU-Net {versions.NNUNET_VERSION} does not continue "
                        "from a file of that name or format. Upgrade nnunetv2, or start without --c."
                    )
                self._plans_of_other_folds()  # one may have started while we built the network
                if earlier := self.results.set_aside_earlier_run(keep=Path(self.log_file)):
                    self.print_to_log_file(f"This fold's earlier run is now in {earlier}. (--c continues.)")
            elif self.resumed_from.stem == Path(FINAL).stem and not self.budget.spent:
                backup = self.results.reopen_finished_run(self.resumed_from)
                self.print_to_log_file(f"Extending the finished run, of which {backup} keeps a copy.")
            self.results.remove_drafts()
            self.results.describe(self.plans_manager.plans, self.dataset_json)
        self.logger.update_config({"plans": self.plans_manager.plans})
        self.logger.start_external_loggers(resume=self.resumed)

    def _plans_of_other_folds(self) -> Json | None:
        """The folds of a model share one plans.json, so ours must train the same model as theirs."""
        others = self.results.other_folds()
        if not others or (stored := self.results.stored_plans()) is None:
            return None
        stored_dataset = read_json(self.results.model / "dataset.json")
        changed = changes.list_changed_dataset_keys(stored_dataset, self.dataset_json)
        plans = self.plans_manager.plans if self.was_initialized else self._requested_plans
        if changed := changed or self._list_changes(stored, plans):
            raise UserError(
                f"{others[0]} in {self.results.model} was started with other values of {changed}, and folds "
                "share their settings. Give yours a name of their own with `nnunet-ext configure --name`."
            )
        return stored

    def _follow_checkpoint(self, path: Path, made_with: Json) -> None:
        """A checkpoint is of use only with the plans that it was trained by, whatever they are now."""
        if changed := changes.list_changed_dataset_keys(made_with["dataset_json"], self.dataset_json):
            raise UserError(
                f"{path} was trained with other {changed} than dataset.json has now. Restore that file, or "
                "start a new run from it with -pretrained_weights."
            )
        try:
            stored = read_json(self.results.model / "plans.json")
        except UserError:
            stored = made_with["plans"]
        # Extending another fold raises the budget in the stored plans.
        if changed := self._list_changes(stored, made_with["plans"], ignored=changes.BUDGET_KEYS):
            raise UserError(
                f"{path} was trained with other values of {changed} than the model that it lies in. Move it "
                "out, and give it to -pretrained_weights to start a new run from it."
            )
        self.resumed_from = path
        if self.was_initialized:
            return
        self._apply_subclass_changes()
        if self.continue_requested:
            name, kind = self.configuration_name, self.settings_class
            self.raised_budgets = changes.find_raised_budgets(stored, self._requested_plans, kind, name)
            stored = update_section(stored, name, self.raised_budgets)
        if changed := self._list_changes(stored, self._requested_plans):
            self.print_to_log_file(f"Keeping this run's own values of {changed}, not the changed plans'.")
        self._adopt(stored)

    def _list_changes(self, stored: Json, other: Json, ignored: Collection[str] = ()) -> str:
        return changes.list_changed_settings(
            stored, other, self.settings_class, self.dataset_json, self.configuration_name, ignored
        )
