"""--truncate leaves every row room for its answer, and says which rows it cut."""

import isobatch
from support.tiny import CONTEXT, write_encoder

# With the template, the second has room for two tokens of an answer.
ROWS = [{"text": "x" * length} for length in (5, CONTEXT - 32, 2 * CONTEXT)]


def test_a_row_that_just_fits_is_cut_too(table):
    table.options["max_tokens"] = None
    summary = table.run(ROWS, truncate=True)
    assert (summary.truncated_prompts, table.column("truncated")) == (2, [False, True, True])
    assert isobatch.preview(table.input, **table.options, truncate=True).longest_prompt == CONTEXT * 3 // 4


def test_a_long_instruction_leaves_room_for_the_cells(table):
    table.options |= {"max_tokens": None, "prompt": "y" * 300 + "{text}", "truncate": True}
    table.run([{"text": "Good kettle"}, {"text": "x" * 200}])
    assert table.column("truncated") == [False, True]
    assert 360 < isobatch.preview(table.input, **table.options).longest_prompt < 370


def test_adding_it_later_runs_just_the_rows_that_it_cuts(table):
    table.options["max_tokens"] = None
    assert table.run(ROWS).succeeded == 2 and "truncated" not in table.rows()[0]
    added = table.run(truncate=True)
    assert added.resumed == 1 and not isobatch.verify(table.input, table.output).wrong
    assert added.digest == table.run(truncate=True, overwrite=True).digest


def test_labels_packs_and_embeddings_say_so_too(table):
    table.options |= {"max_tokens": None, "truncate": True, "overwrite": True}
    for options in ({"labels": "a,b"}, {"labels": "a,b", "pack": 2}):
        table.run(ROWS[::2], **options)
        assert table.column("truncated") == [False, True]
    encoder = write_encoder(table.folder / "bert")
    table.run([{"text": "x" * n} for n in (98, 99)], model=encoder, prompt="{text}", embed=True)
    assert table.column("truncated") == [False, True]
