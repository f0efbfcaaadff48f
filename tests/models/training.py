"""A small data set, and how each training tool is given it and is read afterwards. No tool reaches the network."""

import csv
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from .conftest import FAMILIES

RUN = [sys.executable, "-m", "gpuconv", "run"]
WITHOUT_GPUCONV = "import sys; sys.modules['gpuconv'] = None\n"


def only(family):
    """For a test of one tool, which the environments without it do not collect."""

    def decorate(test):
        test.__test__ = family in FAMILIES
        return pytest.mark.parametrize("tool", [TOOLS[family]])(test)

    return decorate


def program(name):
    folders = [sysconfig.get_path("scripts")]
    if mace := find_spec("mace"):
        folders.append(str(Path(mace.origin).parent.parent / "bin"))  # Where `pip install --target` puts them.
    return shutil.which(name, path=os.pathsep.join(folders))


def finish(command, folder):
    """Returns what it wrote to stderr."""
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done.stderr


def write_data(folder):
    import ase.build
    import ase.io
    from ase.calculators.emt import EMT

    folder.mkdir(exist_ok=True)
    for seed, (name, count) in enumerate({"train": 4, "valid": 2, "other": 4}.items()):
        frames = []
        for number in range(count):
            atoms = ase.build.bulk("Cu", cubic=True, a=3.7)
            atoms.symbols[:2] = "Al"
            atoms.rattle(0.1, seed=10 * seed + number)
            atoms.calc = EMT()
            atoms.get_stress()
            frames.append(atoms)
        ase.io.write(folder / f"{name}.xyz", frames)
    return folder


class SevenNet:
    """It refuses float64, so a script casts its model and batches, and then runs its own `main`."""

    SCRIPT = """
import sys, torch
from sevenn.main.sevenn import main
from sevenn.scripts import train

def doubled(config, build=train.build_E3_equivariant_model):
    model = build(config).double()
    cast = lambda tensor: tensor.double() if tensor.is_floating_point() else tensor
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].apply(cast))
    one_hot = lambda _, inputs, data: data.update({key: data[key].double() for key in ("x", "node_attr")})
    model.onehot_idx_to_onehot.register_forward_hook(one_hot)
    return model

def backward(loss, backward=torch.Tensor.backward):
    with open("losses", "a") as file:
        print(loss.item(), file=file)
    backward(loss)

torch.set_default_dtype(torch.float64)
train.build_E3_equivariant_model, torch.Tensor.backward = doubled, backward
main()
"""
    LOAD = """
from sevenn.util import load_checkpoint
weights = lambda folder: load_checkpoint(f"{folder}/checkpoint_2.pth").build_model().state_dict()
"""

    @staticmethod
    def configure(folder, **training):
        model = {"chemical_species": "Auto", "cutoff": 3.2, "channel": 4, "lmax": 1, "num_convolution_layer": 2}
        model |= {"is_parity": False, "weight_nn_hidden_neurons": [8]}
        train = {
            "random_seed": 1,
            "epoch": 2,
            "per_epoch": 1,
            "device": "cpu",
            "num_workers": 1,
            "is_train_stress": True,
        }
        train |= {"optim_param": {"lr": 0.01}, "scheduler_param": {"gamma": 0.9}, "stress_loss_weight": 0.001}
        data = {"batch_size": 2, "load_trainset_path": ["train.xyz"], "load_validset_path": ["valid.xyz"]}
        (folder / "input.yaml").write_text(json.dumps({"model": model, "train": train | training, "data": data}))
        return ["input.yaml"]

    @classmethod
    def command(cls, folder):
        (folder / "train.py").write_text(cls.SCRIPT)
        return [folder / "train.py", *cls.configure(folder)]

    @staticmethod
    def losses(folder):
        return np.loadtxt(folder / "losses")


class NequIP:
    LOAD = """
from nequip.model import ModelFromCheckpoint
weights = lambda folder: ModelFromCheckpoint(f"{folder}/last.ckpt").state_dict()
"""
    MODEL = {  # noqa: RUF012
        "_target_": "nequip.model.NequIPGNNModel",
        "seed": 1,
        "model_dtype": "float64",
        "type_names": ["Al", "Cu"],
        "r_max": 3.2,
        "l_max": 1,
        "parity": False,
        "num_layers": 2,
        "num_features": 4,
        "radial_mlp_width": 8,
        "avg_num_neighbors": 12.0,
        "per_type_energy_shifts": 0.0,
        "per_type_energy_scales": 1.0,
    }

    @classmethod
    def command(cls, folder, model=MODEL):
        def made(target, **arguments):
            return {"_target_": target, **arguments}

        names, loader = cls.MODEL["type_names"], made("torch.utils.data.DataLoader", batch_size=2)
        transforms = [
            made("nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", model_type_names=names),
            made("nequip.data.transforms.NeighborListTransform", r_max=3.2),
        ]
        data = made("nequip.data.datamodule.ASEDataModule", seed=1, transforms=transforms, val_dataloader=loader)
        data |= {"train_file_path": "train.xyz", "val_file_path": "valid.xyz"}
        data["train_dataloader"] = loader | {"num_workers": 1, "shuffle": True}
        trainer = made("lightning.Trainer", max_epochs=2, accelerator="cpu", log_every_n_steps=1)
        trainer["logger"] = made("lightning.pytorch.loggers.CSVLogger", save_dir=".", name="", version="log")
        trainer["callbacks"] = [made("lightning.pytorch.callbacks.ModelCheckpoint", dirpath=".", save_last=True)]
        loss = made("nequip.train.EnergyForceStressLoss", coeffs={"total_energy": 1, "forces": 1, "stress": 1})
        module = made("nequip.train.EMALightningModule", loss=loss, val_metrics=loss, model=model, ema_decay=0.5)
        module["optimizer"] = made("torch.optim.Adam", lr=0.01)
        config = {"run": ["train"], "data": data, "trainer": trainer, "training_module": module}
        (folder / "config.yaml").write_text(json.dumps(config))
        return [program("nequip-train"), "-cn", "config.yaml"]

    @staticmethod
    def losses(folder):
        with open(folder / "log" / "metrics.csv") as file:
            rows = list(csv.DictReader(file))
        return [float(row[key]) for row in rows for key in sorted(row) if "weighted_sum" in key and row[key]]


class MACE:
    LOAD = """
import torch
def weights(folder):
    pickled, compiled = torch.load(f"{folder}/tiny.model"), torch.jit.load(f"{folder}/tiny_compiled.model")
    layout = {f"{name} {type(part)} {sorted(vars(part))}": torch.zeros(1) for name, part in pickled.named_modules()}
    return pickled.state_dict() | compiled.state_dict(prefix="compiled.") | layout
"""

    @staticmethod
    def command(folder, **changes):
        files = {"first": "train.xyz", "second": "other.xyz"}
        keys = {"energy_key": "energy", "forces_key": "forces", "stress_key": "stress"}
        heads = {name: {"train_file": file, "valid_file": "valid.xyz", **keys} for name, file in files.items()}
        config = {"name": "tiny", "seed": 1, "heads": heads, "E0s": "{13: 0.0, 29: 0.0}", "default_dtype": "float64"}
        config |= {"r_max": 3.2, "hidden_irreps": "4x0e", "max_ell": 1, "correlation": 2, "radial_MLP": "[8]"}
        config |= {"MLP_irreps": "4x0e", "loss": "stress", "batch_size": 4, "valid_batch_size": 2, "max_num_epochs": 2}
        config |= {"ema": True, "ema_decay": 0.5, "num_workers": 1, "plot": False, "device": "cpu"}
        (folder / "config.yaml").write_text(json.dumps(config | changes))
        return [program("mace_run_train"), "--config", "config.yaml"]

    @staticmethod
    def losses(folder):
        (results,) = (folder / "results").glob("*_train.txt")
        return [json.loads(line)["loss"] for line in results.read_text().splitlines()]


TOOLS = {"sevennet": SevenNet, "nequip": NequIP, "mace": MACE}
