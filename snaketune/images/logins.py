"""Logins for registries. They come from the environment, and reach no log, store or command."""

import base64
import json
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from snaketune.config.registries import DOCKER_HUB
from snaketune.errors import UserError
from snaketune.images.programs import ask

VARIABLE = "SNAKETUNE_REGISTRY_LOGIN"
_ECR = re.compile(r"\d{12}\.dkr\.ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\.amazonaws\.com(?:\.cn)?")


class Login(NamedTuple):
    registry: str
    user: str
    password: str

    def write_docker_config(self, folder: Path) -> Path:
        """In the form that Docker, Podman and Buildah all read."""
        key = "https://index.docker.io/v1/" if self.registry == DOCKER_HUB else self.registry
        token = base64.b64encode(f"{self.user}:{self.password}".encode()).decode()
        (folder / "config.json").write_text(json.dumps({"auths": {key: {"auth": token}}}))
        return folder / "config.json"


def login_for(registry: str) -> Login | None:
    """With none, the tool uses whatever `docker login` or its like has stored."""
    for entry in os.environ.get(VARIABLE, "").split():
        secret, _, host = entry.rpartition("@")
        user, _, password = secret.partition(":")
        if not (user and password and host):
            raise UserError(f"{VARIABLE} must hold USER:PASSWORD@REGISTRY, or several of them.")
        if host == registry:
            return Login(registry, user, password)
    if (ecr := _ECR.fullmatch(registry)) and shutil.which("aws"):
        password = ask(["aws", "ecr", "get-login-password", "--region", ecr["region"]])
        return Login(registry, "AWS", password)
    return None
