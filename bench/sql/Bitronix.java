import bitronix.tm.BitronixTransactionManager;
import bitronix.tm.TransactionManagerServices;
import bitronix.tm.resource.jdbc.PoolingDataSource;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.StringJoiner;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;

/** Reads two JDBC URLs, then one duration a line. Answers each duration with a line of JSON. */
public class Bitronix {
    static final String CHANGE = "update accounts set balance = balance + ? where id = ?";

    record Done(int source, int target, long latencyNs) {}

    public static void main(String[] arguments) {
        try {
            serve(Integer.parseInt(arguments[0]), Integer.parseInt(arguments[1]));
        } catch (Exception error) {
            error.printStackTrace();
        }
        // The pool's threads would keep it alive.
        System.exit(1);
    }

    static void serve(int concurrency, int accounts) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        String[] urls = input.readLine().split(" ");
        // The journal keeps its defaults: on disk, with forced writes, in batches.
        TransactionManagerServices.getConfiguration().setServerId("bench").setDisableJmx(true);
        // Its manual wants the pools ready before the manager starts.
        PoolingDataSource first = pool("first", urls[0], concurrency);
        PoolingDataSource second = pool("second", urls[1], concurrency);
        BitronixTransactionManager manager = TransactionManagerServices.getTransactionManager();
        ExecutorService threads = Executors.newFixedThreadPool(concurrency);
        System.out.println("ready");

        for (String line; (line = input.readLine()) != null; ) {
            long startNs = System.nanoTime();
            long endNs = startNs + (long) (Double.parseDouble(line) * 1e9);
            Callable<List<Done>> work = () -> {
                List<Done> done = new ArrayList<>();
                for (long beganNs; (beganNs = System.nanoTime()) < endNs; ) {
                    int source = ThreadLocalRandom.current().nextInt(accounts);
                    int target = ThreadLocalRandom.current().nextInt(accounts);
                    manager.begin();
                    change(first, source, -1);
                    change(second, target, 1);
                    manager.commit();
                    done.add(new Done(source, target, System.nanoTime() - beganNs));
                }
                return done;
            };
            var futures = threads.invokeAll(Collections.nCopies(concurrency, work));
            double elapsedS = (System.nanoTime() - startNs) / 1e9;
            StringJoiner json = new StringJoiner(",", "[" + elapsedS + ",[", "]]");
            for (Future<List<Done>> future : futures) {
                for (Done done : future.get()) {
                    json.add("[" + done.source + "," + done.target + "," + done.latencyNs / 1e9 + "]");
                }
            }
            System.out.println(json);
        }
    }

    static PoolingDataSource pool(String name, String url, int size) {
        PoolingDataSource pool = new PoolingDataSource();
        pool.setClassName("org.postgresql.xa.PGXADataSource");
        pool.setUniqueName(name);
        pool.setMinPoolSize(size);
        pool.setMaxPoolSize(size);
        pool.setPreparedStatementCacheSize(8);
        pool.getDriverProperties().setProperty("url", url);
        pool.init();
        return pool;
    }

    static void change(PoolingDataSource pool, int account, long amount) throws Exception {
        try (Connection connection = pool.getConnection();
                PreparedStatement statement = connection.prepareStatement(CHANGE)) {
            statement.setLong(1, amount);
            statement.setInt(2, account);
            statement.executeUpdate();
        }
    }
}
