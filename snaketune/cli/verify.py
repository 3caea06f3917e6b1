"""Hash every finished file in the store again. What is damaged is set aside, so that the next run
rebuilds just that. The exit status is 1 if there was damage.
"""

import argparse
import sys
from pathlib import Path

from snaketune.cli.flags import add_store_flags, store_from_flags
from snaketune.processes import available_cores
from snaketune.progress import in_units
from snaketune.store import integrity
from snaketune.store.integrity import Damage
from snaketune.store.product import Product, products_in

IN_USE = "A job is using it, so it stays. Stop that job, and verify again."


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_store_flags(parser)


def main(args: argparse.Namespace) -> None:
    store = store_from_flags(args)
    for product in products_in(store):
        if product.manifest_path.exists() and not product.sealed_as():
            print(f"{product.manifest_path} is unreadable, so that product counts as unfinished.")
    damages, products, size = integrity.find_damage(store, min(8, available_cores()))
    checked = f"{products} products, {in_units(size)}"
    if not damages:
        print(f"Checked {checked}: all are whole.")
        return
    # Worked out first: it takes the manifests that a repair removes.
    spoiled = {each.name: each for damage in damages for each in integrity.spoiled_by(damage)}
    # The damage goes last, and only if all these went, so that another call finds what is left.
    followers = sorted(spoiled.values(), key=lambda each: len(each.ancestors()), reverse=True)
    can_repair = all(map(withdraw, followers))
    for damage in damages:
        if damage.product.name not in spoiled:
            repair(damage, can_repair)
    print(f"Checked {checked}: {len(damages)} damaged. The next run rebuilds what it needs.")
    sys.exit(1)


def withdraw(product: Product) -> bool:
    aside = integrity.withdraw(product)
    print(f"{product.name} was made from a file that was damaged by then.")
    print(f"  It is now in {aside}" if aside else f"  {IN_USE}")
    return aside is not None


def repair(damage: Damage, can_repair: bool) -> None:
    undated = len(damage.written) < sum(map(Path.exists, damage.files))
    for path in damage.files:
        print(f"{path} {'has changed' if path.exists() else 'is lost'}.")
    aside = integrity.open_for_repair(damage) if can_repair else None
    print(f"  What it held is now in {aside}" if aside else f"  {IN_USE}")
    if undated:
        print("  Nothing shows when. If a later stage may have read it so, redo that one with -R.")
