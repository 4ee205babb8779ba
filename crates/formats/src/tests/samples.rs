use super::*;
use base64::Engine;
#[test]
#[ignore]
fn samples() {
    use std::fmt::Write;
    let b = |j: &Json| j.as_str().map(|s| base64::prelude::BASE64_STANDARD.decode(s).unwrap());
    let load = |id: u32| {
        serde_json::from_slice::<Json>(&std::fs::read(format!("/tmp/h/samples/registry/id-{id}.json")).unwrap())
            .unwrap()
    };
    let known = Arc::new(crate::KnownSchemas::default());
    for id in 1..=33 {
        let j = load(id);
        let format = serde_json::from_value(j["schemaType"].clone()).unwrap_or(Format::Avro);
        let references = j["references"]
            .as_array()
            .unwrap()
            .iter()
            .map(|r| crate::SchemaFile {
                name: r["name"].as_str().unwrap().into(),
                text: load(match id {
                    31 => 30,
                    33 => 32,
                    _ => 2,
                })["schema"]
                    .as_str()
                    .unwrap()
                    .into(),
            })
            .collect();
        let s = Schema::compile(SchemaSource { format, text: j["schema"].as_str().unwrap().into(), references });
        if let Err(e) = &s {
            println!("SCHEMA {id} {e}");
        }
        known.insert(SchemaId::Number(id), s.map(Arc::new), Instant::now());
    }
    let mut out = String::new();
    for e in std::fs::read_dir("/tmp/h/samples").unwrap() {
        let p = e.unwrap().path();
        let name = p.file_name().unwrap().to_str().unwrap().to_owned();
        if !name.ends_with(".jsonl") || name.contains("readable") {
            continue;
        }
        let envelope = if name.starts_with("py") {
            Envelope::None
        } else if name.starts_with("unwrap") {
            Envelope::Connect
        } else {
            Envelope::Debezium
        };
        let d = Decoding { envelope, known: known.clone(), given: None };
        let mut t = crate::TextDecoder::new(&d);
        let mut r = Reader::of_rows(&d);
        for line in std::fs::read_to_string(&p).unwrap().lines() {
            let j: Json = serde_json::from_str(line).unwrap();
            let (k, v) = (b(&j["key"]), b(&j["value"]));
            let key = k.as_ref().map(|k| String::from_utf8_lossy(t.comparable_key(k, None)).into_owned());
            let (mut cols, mut ph) = (String::new(), Vec::new());
            if let Some(v) = &v
                && let Ok(Some(mut dec)) = r.read(v, None)
            {
                if envelope == Envelope::Debezium {
                    dec = crate::debezium::Change::open(dec).unwrap().after;
                }
                cols = crate::columns::write_columns(&dec.columns());
                if !cols.is_empty() {
                    crate::columns::parse_stored_columns(&cols).unwrap();
                }
                for n in "t,vc,b,j,jb,x,ta,ia,la,ua,h,num,numa,fa,ba,jba,da,tsa,boola,vb".split(',') {
                    if dec.value.field(n).is_some_and(|f| crate::debezium::is_placeholder(&f)) {
                        ph.push(n);
                    }
                }
            }
            let x = t.decode(k.as_deref(), v.as_deref(), Default::default());
            writeln!(out, "{}", json!({"f":name,"key":key,"value":x.value.map(String::from_utf8_lossy),"error":x.error,"cols":cols,"ph":ph})).unwrap();
        }
    }
    std::fs::write("/tmp/fmt_samples.out", out).unwrap();
}
#[test]
#[ignore]
fn mutate_cases() {
    let mut r = fastrand::Rng::with_seed(1);
    for line in std::fs::read_to_string("/work/main/fuzz/cases/formats.txt").unwrap().lines() {
        let parts: Vec<Vec<u8>> = line
            .split("|||")
            .map(|p| {
                let mut it = p.split('%');
                let mut o = it.next().unwrap().as_bytes().to_vec();
                for x in it {
                    o.push(u8::from_str_radix(&x[..2], 16).unwrap());
                    o.extend(x[2..].bytes());
                }
                o
            })
            .collect();
        let schema = str::from_utf8(&parts[0]).unwrap();
        let d = crate::fuzzing::decoding_with(schema, Envelope::Connect);
        for p in &parts[1..] {
            println!("SEED {:?}", json_of(&d, &if schema.is_empty() { p.clone() } else { framed(1, p) }));
        }
        for round in 0..60 {
            let mut m = |p: &[u8]| {
                let mut p = p.to_vec();
                for _ in 0..r.usize(1..3) {
                    let i = r.usize(..p.len());
                    match r.u8(..4) {
                        0 => p[i] = r.u8(..),
                        1 => p.insert(i, r.u8(..)),
                        2 => p[i] = p[r.usize(..p.len())],
                        _ => {
                            p.remove(i);
                        }
                    }
                }
                p
            };
            let s = if round % 2 == 0 || schema.is_empty() {
                schema.to_owned()
            } else {
                String::from_utf8_lossy(&m(&parts[0])).into()
            };
            let bodies: Vec<_> = (0..60).map(|i| m(&parts[1 + i % 2])).collect();
            crate::fuzzing::decode(&s, &Vec::from_iter(bodies.iter().map(|b| &b[..])));
        }
    }
}
