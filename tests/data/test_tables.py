import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import list_contents, list_rows, load_test_data, make_random_image, save_image
from PIL import Image

from fedtemper import UsageError
from fedtemper.config.resolve import resolve_settings
from fedtemper.data.partition import partition_dataset
from fedtemper.data.readers import sheets
from fedtemper.data.readers.files import FileFinder
from fedtemper.workflows.auto_settings import resolve_partition_config

LABELS = [["cat", "dog"][n % 2] for n in range(20)]
EXPECTED = sorted((label, make_random_image(n).tobytes()) for n, label in enumerate(LABELS))
ROWS = "".join(f"images/s{n}.png,{label}\n" for n, label in enumerate(LABELS))
CLEAN = "file,label\n" + ROWS


@pytest.fixture(autouse=True)
def images(use_temporary_directory):
    for n in range(20):
        save_image(Path(f"study/images/s{n}.png"), make_random_image(n))


def load_text(text, **settings):
    Path("study/labels.csv").write_text(text, encoding="utf-8", newline="")
    return load_test_data("study/labels.csv", **settings)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        ROWS,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("\n", ",\n\n,,\n"),
        "Chest study, 2024\nexported\n\n" + CLEAN,
        "File Name,DIAGNOSIS\n" + ROWS,
        "picture,verdict\n" + ROWS,
        "0,1\n" + ROWS,
        "picture,cat\n" + ROWS,
        "Study 7\n" + ROWS,
        CLEAN.replace("images/", "images\\"),
        CLEAN.replace("images/", "C:\\Users\\lab\\study\\Images\\").replace(".png", ".PNG"),
        CLEAN.replace("images/", "").replace(".png", ""),
        CLEAN.replace(",", "  "),
        CLEAN.replace("s2.png,cat", "s2.png,cat.").replace("s4.png,cat", "s4.png,\uff43at\u200b"),
        "file,label,notes\n" + ROWS.replace("\n", ",\n").replace("s5.png,dog,", 's5.png,dog,"big lesion'),
        "file,label,notes\n" + ROWS.replace("cat\n", 'cat,"\n').replace("dog\n", "dog,ok\n"),
        "file,label,notes\n" + ROWS.replace("\n", ',"first line\nsecond, longer"\n'),
        "Image Index,Finding Labels,Spacing[x,y]\n" + ROWS.replace("\n", ",0.1,0.1\n"),
        "image,cat,dog,unknown\n" + ROWS.replace("cat", "1.0,0.0,0.0").replace("dog", "0.0,1.0,0.0"),
        "file,label,"
        + ",".join(f"shape_{n}" for n in range(100))
        + "\n"
        + ROWS.replace("\n", ",0.5" * 100 + "\n"),
    ],
)
def test_manifest_variants_match_clean_manifest(text):
    assert list_contents(load_text(text)) == EXPECTED


@pytest.mark.parametrize("word", ["Y", "case", "target"])
def test_label_that_looks_like_heading_loses_no_rows(word):
    assert len(load_text(ROWS.replace("cat", word)).get_all_images()) == 20
    assert len(load_text(make_pixel_rows("{label},{pixels}").replace("cat", word)).get_all_images()) == 20


def test_spreadsheet_with_title_and_numeric_labels_is_read():
    book = openpyxl.Workbook()
    for row in [["Study"], [], ["Image", "Class"], *([f"s{n}.png", 1 + n % 2] for n in range(20))]:
        book.active.append(row)
    book.save("study/labels.xlsx")
    expected = [({"cat": "1", "dog": "2"}[label], pixels) for label, pixels in EXPECTED]
    assert (
        list_contents(load_test_data("study/labels.xlsx"))
        == list_contents(load_test_data("study"))
        == expected
    )


def test_sites_become_clients_and_patients_stay_in_one_split():
    rows = "".join(f"s{n}.png,{LABELS[n]},{'north' if n < 12 else 'south'},p{n // 4}\n" for n in range(20))
    dataset = load_text("file,label,Hospital,Patient ID\n" + rows)
    assert len({row // 4 for row in dataset.test.rows.tolist()}) == 1
    assert len(dataset.test) == 4
    clients = partition_dataset(dataset, resolve_partition_config(resolve_settings({"partition": "by-site"})))
    assert clients.names == ["north", "south"]
    assert clients.train[0].rows.max() < 12 <= clients.train[1].rows.min()


def test_patient_on_both_sides_of_given_split_is_not_tested_on():
    rows = "".join(f"s{n}.png,{LABELS[n]},{'Train' if n < 14 else 'test'},p{n // 4}\n" for n in range(20))
    dataset = load_text("file,label,split,patient\n" + rows)
    assert (dataset.test.rows.tolist(), dataset.split.left_out) == ([16, 17, 18, 19], {"test": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "images/gone.png,cat\n", "row 22: images/gone.png is missing"),
        (CLEAN.replace("s3.png,dog", "s3.png,"), "label is empty in row 5"),
        (CLEAN + "images/s0.png,dog\n", "more than one label"),
        (CLEAN.replace("s3.png,dog", "s3.png,cat|dog"), "several classes"),
        (CLEAN.replace("s3.png,dog", "s3.png,dog, old"), "Row 5 has more cells"),
        ("file,label,diagnosis\n" + ROWS, "--label-column"),
        ("file,label,split\n" + ROWS.replace("\n", ",fold1\n"), "--split-column"),
        ("file,label\n", "no rows"),
        ("s77,cat\n" + ROWS.replace("images/", "").replace(".png", ""), "row 1: s77 is missing"),
        ("x7,dog\n" + ROWS, "row 1: x7 is missing"),
        ("picture,verdict\nx7,dog\n" + ROWS, "row 2: x7 is missing"),
        ("file,label,patient\n" + ROWS.replace("\n", ",1.23457E+11\n"), "rounded the patients' IDs"),
        (CLEAN.replace("s3.png,dog", "s3.png,#N/A"), "label is #N/A in row 5"),
        (CLEAN.replace("dog", "n/a", 3), "3 images have n/a for a label"),
        (CLEAN.replace("dog", "dog?", 3), "--label-case merge"),
        (CLEAN.replace(",", " ").replace("s3.png dog", "s3.png big dog"), "Row 5 has 3 cells between spaces"),
        ("file,verdict,male,female\n" + ROWS.replace("\n", ",1,0\n"), "--label-column"),
        ("file,Spacing[x,y],verdict\n" + ROWS.replace("png,", "png,1,2,"), "--label-column"),
    ],
)
def test_invalid_rows_are_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        load_text(text)


def test_flag_settles_which_column_is_label():
    text = "file,label,diagnosis\n" + ROWS.replace("png,", "png,x,")
    assert (
        list_contents(load_text(text, label_column="Diagnosis"))
        == list_contents(load_text(text, label_column=3))
        == EXPECTED
    )


def make_pixel_rows(form, cell=str, separator=","):
    cells = (separator.join(cell(value) for value in make_random_image(n).ravel()) for n in range(20))
    return "".join(form.format(n=n, label=LABELS[n], pixels=pixels) + "\n" for n, pixels in enumerate(cells))


NAMES = ",".join(f"pixel{n}" for n in range(64))


@pytest.mark.parametrize(
    "text",
    [
        f"label,{NAMES}\n" + make_pixel_rows("{label},{pixels}"),
        f"Export\n,{NAMES},Class\n" + make_pixel_rows("{n},{pixels},{label}"),
        ",".join(map(str, range(64))) + ",label\n" + make_pixel_rows("{pixels},{label}"),
        make_pixel_rows("{label},{pixels}"),
        f"label,{NAMES},note\n" + make_pixel_rows("{label},{pixels},checked"),
        make_pixel_rows("{pixels};{label}", lambda value: f"{value / 255:.6f}".replace(".", ","), ";"),
    ],
)
def test_pixel_tables_are_read(text):
    assert list_contents(load_text(text)) == EXPECTED


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_colour_pixel_rows_are_read_in_either_order(order):
    ramps = [
        (np.arange(8)[:, None, None] + np.zeros((8, 1), int) + [n, 100, 200]).astype(np.uint8)
        for n in range(9)
    ]
    text = "".join(
        f"c{n % 2}," + ",".join(map(str, r.transpose(order).ravel())) + "\n" for n, r in enumerate(ramps)
    )
    assert np.array_equal(load_text(text).train.store, ramps)


def test_row_between_header_and_pixels_is_named():
    with pytest.raises(UsageError, match="Row 2 has 'unit'"):
        load_text(f"label,{NAMES}\n" + ",".join(["unit"] * 65) + "\n" + make_pixel_rows("{label},{pixels}"))


def test_accent_is_one_class_however_it_is_stored():
    text = CLEAN.replace("cat", "b\u00e9nin").replace("b\u00e9nin", "be\u0301nin", 1)
    assert load_text(text).classes == ("b\u00e9nin", "dog")


def test_table_over_width_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(sheets, "MAX_COLUMNS", 50)
    with pytest.raises(UsageError, match="over the limit"):
        load_text(make_pixel_rows("{label},{pixels}"))


def test_parquet_pixel_tables_and_manifests_are_read():
    pixels = np.stack([make_random_image(n).ravel() for n in range(20)])
    pq.write_table(
        pa.table({"label": LABELS, **{f"p{n}": pixels[:, n] for n in range(64)}}), "pixels.parquet"
    )
    pq.write_table(
        pa.table({"path": [f"s{n}.png" for n in range(20)], "label": LABELS}), "study/list.parquet"
    )
    assert (
        list_contents(load_test_data("pixels.parquet"))
        == list_contents(load_test_data("study/list.parquet"))
        == EXPECTED
    )


def test_hugging_face_shards_keep_their_splits_and_class_names():
    def encoded(n):
        content = io.BytesIO()
        Image.fromarray(make_random_image(n)).save(content, "PNG")
        return {"bytes": content.getvalue(), "path": None}

    features = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    Path("hub/data").mkdir(parents=True)
    for split, rows in (("train", range(16)), ("test", range(16, 20))):
        table = pa.table({"image": [encoded(n) for n in rows], "label": [1 - n % 2 for n in rows]})
        table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
        pq.write_table(table, f"hub/data/{split}-00000-of-00001.parquet")
    dataset = load_test_data("hub")
    assert (dataset.classes, len(dataset.test)) == (("dog", "cat"), 4)
    assert list_contents(dataset) == EXPECTED


@pytest.mark.parametrize("heading", ["Train/Test", "Cohort"])
def test_column_that_says_train_and_test_is_split(heading):
    rows = ROWS.replace("\n", ",Training\n").replace("Training", "hold-out", 4)
    assert load_text(f"file,label,{heading}\n" + rows).test.rows.tolist() == [0, 1, 2, 3]


def test_spellings_of_one_site_are_merged():
    spellings = (
        ["St Mary"] * 8 + ["St. Mary", "st\u00a0mary", "St  Mary.", "St-Mary"] + ["Site 1.1", "Site 11"] * 4
    )
    rows = "".join(f"s{n}.png,{LABELS[n]},{site}\n" for n, site in enumerate(spellings))
    assert set(load_text("file,label,site\n" + rows).sites) == {"St Mary", "Site 1.1", "Site 11"}


def test_signs_keep_classes_apart():
    assert load_text(CLEAN.replace("cat", "HER2+").replace("dog", "HER2-")).classes == ("HER2+", "HER2-")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("cat", "Mass|Effusion", 5)
        .replace("cat", "Effusion")
        .replace("dog", "Pleural Effusion"),
        CLEAN.replace("cat", '"Mass, Effusion"').replace("dog", "No Finding"),
        "file,Mass,Effusion\n" + ROWS.replace("cat", "1,1").replace("dog", "0,0"),
        CLEAN.replace("cat", "Effusion").replace("dog", "Mass") + "images/s0.png,Mass\n",
    ],
)
def test_positive_label_gives_two_classes(text):
    dataset = load_text(text, positive_label="effusion")
    assert dataset.classes == ("not Effusion", "Effusion")
    assert dataset.images.labels.tolist() == [1, 0] * 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN, "no image has the finding"),
        ("file,Mass,Effusion\n" + ROWS.replace("cat", "1,-1").replace("dog", "0,0"), "row 2, 4"),
    ],
)
def test_unclear_finding_is_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        load_text(text, positive_label="Effusion")


def test_hidden_sheets_are_ignored_and_merged_cells_are_expanded():
    book = openpyxl.Workbook()
    for row in [["File", "Label", "Subject No"], *([f"s{n}.png", LABELS[n], n // 4] for n in range(20))]:
        book.active.append(row)
    for top in range(2, 22, 4):
        book.active.merge_cells(f"C{top}:C{top + 3}")
    lookup = book.create_sheet("Lists")
    lookup.append([1, 2])
    lookup.append([3, 4])
    lookup.sheet_state = "hidden"
    book.save("study/labels.xlsx")
    assert [row["patient"] for row in list_rows("study")] == [str(n // 4) for n in range(20)]


@pytest.mark.parametrize("place", ["set/{}.csv", "set/{}/metadata.csv"])
@pytest.mark.parametrize("has_test_labels", [True, False])
def test_one_table_for_each_split_is_read(place, has_test_labels):
    for split, start in (("train", 0), ("test", 10)):
        for n in range(10):  # the same names in both
            save_image(Path(f"set/{split}/{n}.png"), make_random_image(start + n))
        labelled = split == "train" or has_test_labels
        rows = [f"{n}.png,{LABELS[n]}" if labelled else f"{n}.png" for n in range(10)]
        Path(place.format(split)).write_text(
            "\n".join(["file_name,label" if labelled else "file_name", *rows])
        )
    dataset = load_test_data("set")
    count = 20 if has_test_labels else 10
    assert list_contents(dataset) == sorted((LABELS[n], make_random_image(n).tobytes()) for n in range(count))
    assert (len(dataset.test), dataset.split.has_own_test) == ((10, True) if has_test_labels else (2, False))


def test_namesakes_are_found_without_comparing_each_with_all(monkeypatch):
    for n in range(300):
        save_image(Path(f"study/case{n}/image.png"), make_random_image(n))
    calls, split = [], FileFinder._split_path
    monkeypatch.setattr(
        FileFinder, "_split_path", staticmethod(lambda path: calls.append(path) or split(path))
    )
    dataset = load_text("".join(f"D:\\study\\case{n}\\image.png,{LABELS[n % 2]}\n" for n in range(300)))
    assert [Path(file).parent.name for file in dataset.files] == [f"case{n}" for n in range(300)]
    assert len(calls) < 3 * 300


def write_shard(path, rows, labels=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": Path(f"study/images/s{n}.png").read_bytes(), "path": None} for n in rows]
    features = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": images, "label": labels or [n % 2 for n in rows]})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), path)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-0", "data/eval-0", "data/holdout-0"],
        ["default/partial-train/0000", "default/partial-validation/0000", "default/partial-test/0000"],
    ],
)
def test_hugging_face_split_names_are_recognized(names):
    for name, rows in zip(names, (range(12), range(12, 14), range(14, 20)), strict=True):
        write_shard(f"hub/{name}.parquet", rows)
    save_image(Path("hub/sample.png"), make_random_image(99))
    dataset = load_test_data("hub")
    assert ([len(part) for part in dataset.splits.values()], list_contents(dataset)) == ([12, 2, 6], EXPECTED)


def test_hugging_face_split_without_labels_is_left_out():
    write_shard("hub/train-0.parquet", range(20))
    write_shard("hub/test-0.parquet", range(4), [-1] * 4)
    assert list_contents(load_test_data("hub")) == EXPECTED


@pytest.mark.parametrize(
    ("other", "message"), [("b/train-0", "several configs"), ("a/extra-0", "Which split")]
)
def test_hugging_face_shards_that_do_not_belong_together_are_rejected(other, message):
    write_shard("hub/a/train-0.parquet", range(10))
    write_shard(f"hub/{other}.parquet", range(10, 20))
    with pytest.raises(UsageError, match=message):
        load_test_data("hub")


@pytest.mark.parametrize("side_columns", ["laterality", "laterality,age"])
def test_test_tables_side_columns_are_not_its_labels(side_columns):
    cells = ",L" + ",50" * side_columns.count(",")
    train = "".join(f"s{n}.png{cells},{LABELS[n]}\n" for n in range(16))
    Path("study/train.csv").write_text(f"image,{side_columns},target\n{train}")
    Path("study/test.csv").write_text(
        f"image,{side_columns}\n" + "".join(f"s{n}.png{cells}\n" for n in range(16, 20))
    )
    dataset = load_test_data("study")
    assert (dataset.classes, len(dataset.images)) == (("cat", "dog"), 16)


def test_negated_finding_is_negative_and_missing_one_is_rejected():
    names = ["mass", "no mass", "cyst", "no cyst"] * 5
    text = "".join(f"s{n}.png,{name}\n" for n, name in enumerate(names))
    assert load_text(text, positive_label="mass").images.labels.tolist() == [1, 0, 0, 0] * 5
    with pytest.raises(UsageError, match="n/a for a label"):
        load_text(text.replace("no cyst", "n/a"), positive_label="mass")


@pytest.mark.parametrize("labels", [("['D']", "['G']", "\"['D', 'G']\""), ("0", "1", "0 1")])
def test_lists_of_findings_are_not_classes(labels):
    with pytest.raises(UsageError, match="--positive-label"):
        load_text("file,label\n" + "".join(f"s{n}.png,{labels[n % 3]}\n" for n in range(20)))


def test_column_that_only_has_roles_heading_can_be_switched_off():
    text = "file,label,site,subset\n" + ROWS.replace("\n", ",,A\n")
    assert list_contents(load_text(text, site_column="none", split_column="none")) == EXPECTED


def test_numeric_names_and_json_lines_are_read():
    for n in range(20):
        save_image(Path(f"set/{n:04}.png"), make_random_image(n))
    Path("set/metadata.jsonl").write_text(
        "".join(json.dumps({"id": n, "label": n % 2}) + "\n" for n in range(20))
    )
    assert list_contents(load_test_data("set")) == [
        (str(int(label == "dog")), pixels) for label, pixels in EXPECTED
    ]


def test_second_id_column_keeps_lesion_together_where_patient_is_unknown():
    rows = "".join(f"s{n}.png,{LABELS[n // 4]},{n if n < 2 else ''},L{n // 4}\n" for n in range(20))
    dataset = load_text("file,label,patient_id,lesion_id\n" + rows, blank_patients="separate")
    assert (len(dataset.test), len({row // 4 for row in dataset.test.rows.tolist()})) == (8, 2)


def save_sheets(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("study/labels.xlsx")
    return "study/labels.xlsx"


def make_sheet_rows(numbers, name="s{}.png"):
    return [["File", "Label"], *([name.format(n), LABELS[n]] for n in numbers)]


def test_sheet_whose_names_have_no_suffix_is_not_taken_for_legend():
    first, second = make_sheet_rows(range(14)), make_sheet_rows(range(14, 20), "s{}")
    dataset = load_test_data(save_sheets(train=first, test=second))
    assert (list_contents(dataset), dataset.test.rows.tolist()) == (EXPECTED, list(range(14, 20)))
    with pytest.raises(UsageError, match="several tables"):
        load_test_data(save_sheets(North=first, South=second))


@pytest.mark.parametrize("name", ["s{}.png", "s{}"])
def test_legend_is_ignored_although_its_codes_name_files(name):
    save_image(Path("study/logos/1.png"), make_random_image(99))
    legend = [["Code", "Meaning"], [1, "cat"], [2, "dog"]]
    assert (
        list_contents(load_test_data(save_sheets(Legend=legend, Scans=make_sheet_rows(range(20), name))))
        == EXPECTED
    )


FILES = [f"s{n}.png" for n in range(20)]


@pytest.mark.parametrize(
    "columns",
    [
        {"taken": pa.array(range(1, 21), pa.timestamp("ns"))},
        {"hash": pa.array([bytes([200 + n]) * 16 for n in range(20)], pa.binary(16))},
        {"hash": [bytes([200 + n]) * 32 for n in range(20)]},
        {"file": [name.encode() for name in FILES], "label": [label.encode() for label in LABELS]},
        {"file": None, "image": [{"bytes": None, "path": name} for name in FILES]},
    ],
)
def test_parquet_manifest_reads_alike_whatever_its_columns_types(columns):
    overrides = {"file": FILES, "label": LABELS} | columns
    pq.write_table(
        pa.table({name: cells for name, cells in overrides.items() if cells}), "study/list.parquet"
    )
    assert list_contents(load_test_data("study/list.parquet")) == EXPECTED


def test_embedded_masks_are_not_taken_for_images_that_stay_files():
    images = [{"bytes": None, "path": name} for name in FILES]
    masks = [Path("study/images/s0.png").read_bytes()] * 20
    pq.write_table(pa.table({"image": images, "mask": masks, "label": LABELS}), "study/list.parquet")
    assert list_contents(load_test_data("study/list.parquet")) == EXPECTED


def test_labels_in_another_encoding_are_rejected():
    np.savez(
        "set.npz", images=make_random_image(0, (20, 8, 8)), labels=np.array([b"b\xe9nin", b"malin"] * 10)
    )
    with pytest.raises(UsageError, match="not UTF-8"):
        load_test_data("set.npz")


def test_notes_list_role_of_each_column():
    dataset = load_text("file,label,Sex,Ward\n" + ROWS.replace("\n", ",F,3\n"), subgroups="sex")
    notes = " ".join(dataset.private_notes)
    assert "Not used: Ward." in notes
    assert "No patients are known" in notes
