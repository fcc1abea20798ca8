"""Install torchcorn with no extras into a new environment outside the checkout, and run the demo there."""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import click

CHECKOUT = Path(__file__).resolve().parents[1]


@click.command(help=__doc__)
@click.argument("way", type=click.Choice(["wheel", "git"]))
def main(way):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if way == "wheel":  # `build` makes the sdist, and then the wheel from it.
            subprocess.run([sys.executable, "-m", "build", "--outdir", scratch, CHECKOUT], check=True)
        package = next(scratch.glob("*.whl")) if way == "wheel" else f"git+{CHECKOUT.as_uri()}"
        venv.create(scratch / "env", with_pip=True)
        programs = scratch / "env" / ("Scripts" if sys.platform == "win32" else "bin")
        subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", package], check=True)
        demo = subprocess.run(
            [programs / "torchcorn", "demo", "--json"], cwd=scratch, check=True, stdout=subprocess.PIPE
        )
        accuracy = json.loads(demo.stdout)["test"]["accuracy"]
    click.echo(f"The demo ran from a {way} install, and scored {accuracy:.1%} on its generated pictures.")
    if accuracy < 0.9:
        raise click.ClickException("That is below 90%.")


if __name__ == "__main__":
    main()
