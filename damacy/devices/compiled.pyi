def new_capsule(
    address: int,
    shape: tuple[int, ...],
    element: tuple[int, int],
    device: tuple[int, int],
    owner: object,
    versioned: bool,
    is_copy: bool,
) -> object: ...
