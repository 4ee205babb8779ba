// A whole worker: one record a line in, one reply a line out.
require("node:readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, key, value } = JSON.parse(line);
  const total = Number(JSON.parse(value).total);
  if (Number.isNaN(total)) {
    console.log(JSON.stringify({ hold: id, error: "the total is not a number" }));
  } else {
    console.error(`billed ${key} ${total.toFixed(2)}`);
    console.log(JSON.stringify({ ack: id }));
  }
});
