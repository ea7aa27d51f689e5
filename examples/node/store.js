// One JSON file, replaced atomically. That suits an example: each save rewrites everything.
import { randomBytes } from "node:crypto";
import fs from "node:fs";
import path from "node:path";
import { tryLock } from "fs-native-extensions";

const VERSION = 1;

export class Store {
  constructor(folder) {
    this.file = path.resolve(folder, "bank.json");
    if (!fs.existsSync(folder)) fs.mkdirSync(folder);
    // The system drops this lock when the process dies.
    if (!tryLock(fs.openSync(`${this.file}.lock`, "a"))) {
      throw new Error(`Another process is using ${folder}. Stop it, or use another folder.`);
    }
    const saved = fs.existsSync(this.file) ? JSON.parse(fs.readFileSync(this.file, "utf8")) : {};
    if ((saved.version ?? VERSION) !== VERSION) {
      throw new Error(`${this.file} has format ${saved.version}, and this reads ${VERSION}.`);
    }
    this.storeId = saved.storeId ?? randomBytes(8).toString("hex");
    // Counts saves, so that the coordinator can tell an older copy of the file.
    this.position = saved.position ?? 0;
    // The coordinator's log that this store belongs to.
    this.log = saved.log ?? null;
    this.balances = new Map(saved.balances);
    // By transaction id: the accounts that it locks, and the balances that it would write.
    this.prepared = new Map(saved.prepared);
    // Commits that are applied, until the coordinator says to forget them.
    this.applied = new Set(saved.applied);
    // The last process may have died between its rename and its sync.
    this.save();
    sync(path.dirname(path.resolve(folder)));
  }

  // A failure ends the process, as nobody can say what is on the disk.
  save() {
    const { storeId, log, balances, prepared, applied } = this;
    const position = ++this.position;
    const text = JSON.stringify(
      { version: VERSION, storeId, position, log, balances, prepared, applied },
      (_, value) => (value instanceof Map || value instanceof Set ? [...value] : value),
    );
    fs.writeFileSync(`${this.file}.new`, text);
    sync(`${this.file}.new`);
    fs.renameSync(`${this.file}.new`, this.file);
    sync(path.dirname(this.file));
  }
}

function sync(name) {
  const descriptor = fs.openSync(name, "r");
  fs.fsyncSync(descriptor);
  fs.closeSync(descriptor);
}
