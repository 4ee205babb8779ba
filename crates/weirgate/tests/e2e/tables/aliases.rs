use super::*;

/// How many of 200 queries and lookups of `t` each table answered.
fn shares(site: &Site, staleness: &str) -> [usize; 2] {
    let table = |round: usize| {
        let (_, body) = match round % 10 {
            0 => site.http(
                "POST /v1/sql",
                json!({"sql": "SELECT max(a.n) FROM t a, T b", "staleness": staleness}).to_string(),
            ),
            _ => site.http(&format!("GET /v1/tables/t/rows/7?staleness={staleness}"), ""),
        };
        serde_json::from_str::<Value>(&body).unwrap()["freshness"]["table"].as_str().expect(&body).to_owned()
    };
    let tables: Vec<_> = (0..200).map(table).collect();
    ["t", "v2"].map(|name| tables.iter().filter(|table| *table == name).count())
}

#[test]
fn an_alias_shares_queries_among_the_tables_that_are_fresh_enough() {
    let mut site = site_with_table(2, "--upsert", "n BIGINT");
    site.create_table("v2 --stream s --upsert", "n BIGINT, extra TEXT").ok();
    site.run("table pause v2").ok();
    write_numbers(&site, "", 0..100);
    assert_eq!(site.json("table alias t t V2=30")["tables"], json!({"t": 70, "v2": 30}));
    assert_eq!([shares(&site, "0s"), shares(&site, "any")], [[200, 0]; 2]);

    site.run("table resume v2").ok();
    site.restart_server();
    site.run("table show v2").ok();
    let [old, new] = shares(&site, "0s");
    assert!(old + new == 200 && (25..100).contains(&new), "{old} and {new}");

    site.run("table alias t t=0 v2").exits(0, "table v2 has the column extra TEXT, and t has not");
    assert_eq!(shares(&site, "any"), [0, 200]);
    site.sql("SELECT nothing FROM t", "").exits(2, "alias t chose table v2");
    site.run("table show t").exits(0, "100% to v2");
    site.run("table pause v2").ok();
    write_numbers(&site, "", 1007..1008);
    assert_eq!(site.run("get t 7 --format csv").exits(0, "from t;").stdout, "n\n1007\n");

    site.run("table delete t --yes").exits(1, "alias t names table t");
    site.run("table alias t v2").ok();
    site.run("get t 7 --wait 0s").exits(4, "table v2 is not fresh enough");
    site.run("table resume v2").ok();
    site.run("table delete t --yes").ok();
    site.run("get t 7").exits(0, "from v2;");
    site.run("table show t").exits(1, "t is an alias");
    site.create_table("T --stream s", "n BIGINT").exits(1, "is an alias");
    site.run("table alias a v2=90").exits(2, "add up to 90");
    site.run("table alias a v2 t").exits(1, "t is an alias");
    site.run("table alias t --delete").ok();
    site.run("get t 7").exits(1, "no table named t");
    assert_eq!(site.run("table alias").ok().stdout, "there are no aliases\n");
}
