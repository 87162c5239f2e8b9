"""Pieces of the objects that people write for DRA."""

DRIVER = "gpu.amd.com"
API_VERSION = "resource.k8s.io/v1"


def request(name="gpu", memory=None, cus=None, on=None, **fields):
    """`on` is a GPU's id."""
    amounts = {key: str(n) for key, n in (("memory", memory), ("computeUnits", cus)) if n is not None}
    exactly = {
        "deviceClassName": DRIVER,
        **({"capacity": {"requests": amounts}} if amounts else {}),
        **fields,
    }
    if on:
        exactly["selectors"] = [{"cel": {"expression": f'device.attributes["{DRIVER}"].uuid == "{on}"'}}]
    return {"name": name, "exactly": exactly}


def opaque(parameters, **fields):
    return {"opaque": {"driver": DRIVER, "parameters": parameters}, **fields}


def claim(name, *requests, parameters=None, **fields):
    devices = {
        "requests": list(requests),
        **({"config": [opaque(parameters)]} if parameters else {}),
        **fields,
    }
    metadata = {"name": name}
    return {
        "apiVersion": API_VERSION,
        "kind": "ResourceClaim",
        "metadata": metadata,
        "spec": {"devices": devices},
    }


def template(name, *requests, **options):
    made = claim(name, *requests, **options)
    return made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


def user(name, *claims, **fields):
    """A container. Each of `claims` is NAME or NAME/REQUEST."""
    named = [dict(zip(("name", "request"), text.split("/"), strict=False)) for text in claims]
    return {"name": name, "resources": {"claims": named}, **fields}


def shared(*names):
    return [{"name": name, "resourceClaimName": name} for name in names]


def own(**templates):
    return [{"name": name, "resourceClaimTemplateName": source} for name, source in templates.items()]
