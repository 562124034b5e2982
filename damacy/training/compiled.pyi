from damacy.agent.arrays import Ints, Ints2
from damacy.plan.tables import Crops
from damacy.training.fields.expand import Tables

def expand(
    tables: Tables,
    source: Ints,
    origin: Ints2,
    mirrored: Ints,
    exchanged: Ints,
    crops: Crops,
    local: Ints,
    arrays: Ints,
) -> tuple[int, int]: ...
def permute(numbers: Ints, total: int, keys: Ints) -> Ints: ...
