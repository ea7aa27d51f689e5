// Moves money between two participants, exactly once.
// Exits 0 if it committed, 1 if this run changed nothing, 2 for bad usage and 3 if it is in doubt.
// After a 3, only a 0 settles it: a later run may be refused although the first has committed.
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { connect, metadata, reasonOf } from "./wire.js";

const ATTEMPTS = 8;
const [from, to, amount, operationId] = process.argv.slice(2);
const placesFit = to?.includes("/") && (from === "-" || from.includes("/"));
if (!operationId || !placesFit || !/^[1-9]\d{0,14}$/.test(amount)) {
  console.error("Usage: node client.js FROM TO AMOUNT OPERATION_ID");
  console.error("FROM and TO are BANK/ACCOUNT. FROM may be - for cash.");
  process.exit(2);
}

function call(method, place) {
  const [, participant, account] = place.match(/^(.*?)\/(.*)$/s);
  return { participant, method, argumentsJson: JSON.stringify({ account, amount: +amount }) };
}

async function transfer(coordinator) {
  const transact = promisify(coordinator.Transact).bind(coordinator);
  const withdrawal = from === "-" ? [] : [call("withdraw", from)];
  const request = { calls: [...withdrawal, call("deposit", to)], operationId };
  // Once an attempt is in doubt, a later refusal does not prove that nothing committed.
  let inDoubt = false;
  for (let attempt = 1; ; attempt++) {
    try {
      const reply = await transact(request, metadata(), { deadline: Date.now() + 35_000 });
      console.log(`${reply.replayed ? "replayed" : "committed"} ${reply.resultsJson.join(" ")}`);
      return 0;
    } catch (error) {
      const info = reasonOf(error);
      inDoubt ||= !info || info.reason === "OPERATION_IN_PROGRESS";
      // The operation id makes it safe to repeat even a request that may have committed.
      if (attempt < ATTEMPTS && (!info || info.metadata.retryable === "true")) {
        request.options = { age: info?.metadata.age ?? request.options?.age };
        await sleep(Math.random() * 50 * 2 ** attempt);
        continue;
      }
      console.error(`${inDoubt ? "In doubt, so run it again" : info.reason}: ${error.details}`);
      return inDoubt ? 3 : 1;
    }
  }
}

const coordinator = connect("Coordinator");
process.exitCode = await transfer(coordinator);
coordinator.close();
