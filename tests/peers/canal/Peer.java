import com.alibaba.fastjson2.*;
import com.alibaba.otter.canal.common.AbstractCanalLifeCycle;
import com.alibaba.otter.canal.connector.core.producer.MQMessageUtils;
import com.alibaba.otter.canal.parse.inbound.mysql.MysqlEventParser;
import com.alibaba.otter.canal.parse.index.MemoryLogPositionManager;
import com.alibaba.otter.canal.parse.support.AuthenticationInfo;
import com.alibaba.otter.canal.protocol.*;
import com.alibaba.otter.canal.protocol.position.EntryPosition;
import com.alibaba.otter.canal.sink.CanalEventSink;
import java.io.FileReader;
import java.net.InetSocketAddress;
import java.util.*;
import java.util.concurrent.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Canal's own parser, flat messages and partitioning, into one topic. Its argument is a file of settings. */
public class Peer extends AbstractCanalLifeCycle implements CanalEventSink<List<CanalEntry.Entry>> {
    static final Properties settings = new Properties();
    static Producer<byte[], byte[]> kafka;
    final ThreadPoolExecutor pool = (ThreadPoolExecutor) Executors.newFixedThreadPool(1);
    long batch = 0;

    public static void main(String[] args) throws Exception {
        settings.load(new FileReader(args[0]));
        ((ch.qos.logback.classic.Logger) org.slf4j.LoggerFactory.getLogger("ROOT")).setLevel(ch.qos.logback.classic.Level.WARN);
        // One request at a time. If a new partition refuses the first batch and takes the second, the first never gets in.
        Map<String, Object> client = Map.of(
            "bootstrap.servers", settings.getProperty("peer.broker"), "max.in.flight.requests.per.connection", 1);
        kafka = new KafkaProducer<>(client, new ByteArraySerializer(), new ByteArraySerializer());
        MysqlEventParser parser = new MysqlEventParser();
        InetSocketAddress server = new InetSocketAddress("127.0.0.1", Integer.parseInt(settings.getProperty("port")));
        parser.setDestination("peer");
        parser.setSlaveId(7002);
        parser.setDetectingEnable(false);
        parser.setParallel(false);
        parser.setMasterInfo(new AuthenticationInfo(server, settings.getProperty("user"), settings.getProperty("password")));
        parser.setMasterPosition(new EntryPosition(settings.getProperty("file"), Long.parseLong(settings.getProperty("offset"))));
        MemoryLogPositionManager positions = new MemoryLogPositionManager();
        positions.start();
        parser.setLogPositionManager(positions);
        parser.setEventSink(new Peer());
        parser.start();
        Thread.currentThread().join();
    }

    public boolean sink(List<CanalEntry.Entry> entries, InetSocketAddress from, String destination) {
        int partitions = Integer.parseInt(settings.getProperty("peer.partitions"));
        Message message = new Message(++batch, false, entries);
        for (FlatMessage flat : MQMessageUtils.messageConverter(MQMessageUtils.buildMessageData(message, pool), batch)) {
            FlatMessage[] parts = MQMessageUtils.messagePartition(flat, partitions, ".*\\..*:$pk$", true);
            for (int number = 0; number < parts.length; number++) {
                if (parts[number] == null) continue;
                byte[] value = JSON.toJSONBytes(parts[number], JSONWriter.Feature.WriteNulls, JSONWriter.Feature.LargeObject);
                kafka.send(new ProducerRecord<>(settings.getProperty("topic"), number, null, value));
            }
        }
        kafka.flush();
        return true;
    }

    public void interrupt() {}
}
