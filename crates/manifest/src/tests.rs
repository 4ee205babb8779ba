//! Tests which changes a manifest accepts, and pins its stored bytes.

use super::*;

#[test]
fn a_change_is_accepted_only_if_its_basis_still_holds_and_replay_agrees() {
    let part = |start, end| Segment { start, end, ..Segment::default() };
    let cut = |end| Change::Cut { end, writer: None };
    let store = |start, end| Change::Store(part(start, end));
    let merge = |start, end| Change::Replace { segment: part(start, end), covered_until: 0 };
    let mut manifest = Manifest::default();
    let mut replayed = Manifest::default();
    let mut history = vec![Manifest::default()];
    // Each case has the number of changes that the proposing replica has missed, the change, and the segments that
    // result, or `None` if the change is refused.
    for (missed, change, expected) in [
        (0, store(0, 5), None),
        (0, cut(5), Some("")),
        (1, cut(6), None),
        (0, store(0, 6), None),
        (1, store(0, 5), Some("0..5")),
        (1, store(0, 5), None),
        (0, cut(12), Some("0..5")),
        (0, cut(9), Some("0..5")),
        (1, store(5, 12), None),
        (0, store(5, 9), Some("0..5 5..9")),
        (0, merge(0, 7), None),
        (0, cut(12), Some("0..5 5..9")),
        (1, merge(0, 9), Some("0..9")),
        (1, merge(0, 9), None),
        (0, Change::Bar, Some("0..9")),
        (1, merge(0, 9), None),
        (1, Change::Seek { id: 1, to: 20, last: Some(part(9, 20)) }, None),
        (0, Change::Seek { id: 1, to: 20, last: Some(part(9, 20)) }, Some("0..9 9..20")),
        (1, store(9, 12), None),
        (0, Change::Seek { id: 1, to: 3, last: Some(part(0, 3)) }, Some("0..3")),
        (1, Change::Expire(3), None),
        (0, Change::Expire(3), Some("")),
    ] {
        let mut known = history[history.len() - 1 - missed].clone();
        let changed = manifest.change(known.version(), &change);
        let segments = manifest.segments.iter().map(|segment| format!("{:?}", segment.start..segment.end));
        let segments = segments.collect::<Vec<_>>().join(" ");
        assert_eq!(changed.is_some().then_some(segments.as_str()), expected);
        if let Some(offsets) = changed {
            history.push(manifest.clone());
            replayed.apply(manifest.delta(offsets));
        }
        known.apply(manifest.since(known.version()));
        assert_eq!([&replayed, &known], [&manifest; 2]);
    }
}

#[test]
fn stored_bytes_are_pinned() {
    let file = Some(StoredFile { name: "f".into(), bytes: 5, hash: 6 });
    let segment = Segment {
        start: 1,
        end: 2,
        rows: 3,
        size: 4,
        file,
        rejects: 7,
        reject_file: Some(StoredFile::default()),
        unknown_fields: [("u".into(), 8)].into(),
        lost: 9,
        newest: Some(10),
        sealed_at: 11,
        is_skipped: true,
        dismissed: 0,
        complete_as_of: 0,
    };
    let manifest = Manifest {
        went_back_to: None,
        dismissed_until: 0,
        damaged_from: None,
        generation: 1,
        position: 2,
        cut: Some(3),
        covered_until: 4,
        segments: vec![segment],
        revision: 5,
        rewrites: 6,
        writer: Some(7),
        columns: 8,
        seek: 9,
    };
    #[rustfmt::skip]
    let pinned = [
        10, 77,  8, 1,  16, 2,  24, 3,  32, 4,  42, 43,  8, 1,  16, 2,  24, 3,  32, 4,
        42, 14,  10, 1, b'f',  16, 5,  25, 6, 0, 0, 0, 0, 0, 0, 0,  48, 7,  58, 0,  66, 5, 10, 1, b'u', 16, 8,
        72, 9,  80, 10,  88, 11,  96, 1,  48, 5,  56, 6,  65, 7, 0, 0, 0, 0, 0, 0, 0,  72, 8,
        81, 9, 0, 0, 0, 0, 0, 0, 0,  16, 1,  24, 2,
    ];
    assert_eq!(manifest.delta(1..2).encode_to_vec(), pinned);

    let segments = vec![Segment { dismissed: 1, complete_as_of: 4, ..Segment::default() }];
    let of_level_2 = Manifest { segments, dismissed_until: 2, damaged_from: Some(3), ..Manifest::default() };
    assert_eq!(of_level_2.encode_to_vec(), [42, 4, 104, 1, 112, 4, 96, 2, 104, 3]);
}
