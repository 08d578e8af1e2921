"""How large the steps and the pools should be, from what the layers declare and the memory at hand."""

from isobatch import machine
from isobatch.errors import SetupError, gigabytes
from isobatch.loading.options import EngineOptions
from isobatch.models.model import Model
from isobatch.step import Capacity, pages_for, window_pages_for

# What a step's intermediate arrays may take, which bounds its tokens.
WORKSPACE_BYTES = 160 << 20
ROWS_PER_EXPERT = 128
KV_TOKENS = 65536
LEAST_KV_TOKENS = 1024
# A tenant may hold half of the pool, less the watermark.
MULTI_TENANT_SCALE = 2.04
# Where no layer keeps whole pages, they only index the prefixes, and can be many.
INDEXED_TOKENS = 1 << 19
# Each recurrent sequence reads and writes its whole state in a step, so more gain nothing.
RECURRENT_SEQUENCES = 128
LEAST_SLOTS, SPARE_SLOTS = 3, 8
# Memory left for the workspace, the tokeniser and Python itself.
RESERVE_BYTES = 500 << 20


def best_step_tokens(model: Model) -> int:
    """Enough to give each expert the rows that hide fetching it. More pushes activations out of cache."""
    _, experts, top_k = model.expert_shape
    return max(512 if model.causal else 1024, ROWS_PER_EXPERT * round(experts / max(top_k, 1)))


def most_step_tokens(model: Model, workspace: int = WORKSPACE_BYTES) -> int:
    return max(256, workspace // token_workspace(model))


def token_workspace(model: Model) -> int:
    return 4 * (max(work.floats for work in model.works) + 4 * model.width)


def usual_room(free: int) -> int:
    """What the pools may take of the memory that the weights leave."""
    return (free - RESERVE_BYTES) // 2


def capacity_for(
    model: Model,
    options: EngineOptions,
    room: int | None = None,
    tokens: int = KV_TOKENS,
    total: int | None = None,
) -> Capacity:
    """The pools take at most `room` bytes, and hold about `tokens`, unless the options say otherwise.

    They may never take more than `total`, which is this machine's memory if it is not given.
    """
    each, slots = model.footprint, 0
    room = usual_room(machine.available_memory()) if room is None else room
    if each.slot_bytes:
        wanted = (options.max_running or RECURRENT_SEQUENCES) * 5 // 4 + SPARE_SLOTS
        share = room // 2 if each.page_bytes or each.window_page_bytes else room
        slots = max(LEAST_SLOTS, min(wanted, share // each.slot_bytes, pages_for(INDEXED_TOKENS)))
        room -= slots * each.slot_bytes

    def fitting(tokens: int, room: int, size: int) -> int:
        return max(pages_for(LEAST_KV_TOKENS), min(pages_for(tokens), room // size))

    asked, least_window_pages = pages_for(options.kv_tokens or 0), window_pages_for(each.window)
    scale = MULTI_TENANT_SCALE if options.multi_tenant else 1
    tokens, context = int(scale * tokens), int(scale * model.context)
    if options.multi_tenant and not asked:
        least_window_pages *= 4  # Two windows for each of two tenants.
    window_pages, pages = 0, pages_for(max(INDEXED_TOKENS, context))
    if each.window_page_bytes:
        window_pages = max(
            least_window_pages,
            fitting(tokens, room // 2 if each.page_bytes else room, each.window_page_bytes),
        )
    if each.page_bytes:
        # No more window pages are needed than there are pages.
        left = max(
            room - window_pages * each.window_page_bytes,
            room * each.page_bytes // (each.page_bytes + each.window_page_bytes),
        )
        pages = asked or fitting(max(tokens, context), left, each.page_bytes)
    elif each.window_page_bytes and asked:
        window_pages, pages = asked, max(pages, asked) if asked >= least_window_pages else asked
    window_pages = min(window_pages, pages)
    needed = pages * each.page_bytes + window_pages * each.window_page_bytes
    total = total or machine.total_memory()
    if asked and needed > total:
        raise SetupError(
            f"--kv-tokens {options.kv_tokens:,} needs {gigabytes(needed)}, "
            f"and this machine has {gigabytes(total)}."
        )
    return Capacity(pages, window_pages, each.window, slots, options.multi_tenant)
