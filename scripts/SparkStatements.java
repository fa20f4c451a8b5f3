import com.fasterxml.jackson.databind.ObjectMapper;
import io.delta.tables.DeltaTable;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.types.StructType;

/**
 * Runs each line of standard input as Spark SQL, and answers it with one line of JSON: {"rows": [...]}, each row as
 * text, or {"error": "..."}. `scripts/spark` launches it.
 */
public class SparkStatements {
    /** A table whose last column is generated. Spark's SQL refuses to create one, so Delta's builder does. */
    private static final Pattern GENERATED = Pattern.compile(
            "CREATE TABLE delta.`(.+)` \\((.+), (\\w+) (\\w+) GENERATED ALWAYS AS \\((.+)\\)\\) USING delta *");

    public static void main(String[] arguments) throws IOException {
        var answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        var statements = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var json = new ObjectMapper();
        try (var spark = SparkSession.builder().getOrCreate()) {
            spark.sparkContext().setLogLevel("ERROR");
            for (String statement; (statement = statements.readLine()) != null; ) {
                answers.println(json.writeValueAsString(run(spark, statement)));
            }
        }
    }

    private static Map<String, Object> run(SparkSession spark, String statement) {
        try {
            var parts = GENERATED.matcher(statement);
            if (parts.matches()) {
                var column = DeltaTable.columnBuilder(spark, parts.group(3)).dataType(parts.group(4));
                DeltaTable.create(spark)
                        .location(parts.group(1))
                        .addColumns(StructType.fromDDL(parts.group(2)))
                        .addColumn(column.generatedAlwaysAs(parts.group(5)).build())
                        .execute();
                return Map.of("rows", List.of());
            }
            return Map.of("rows", spark.sql(statement).collectAsList().stream().map(Object::toString).toList());
        } catch (Exception error) {
            error.printStackTrace();
            return Map.of("error", error.toString());
        }
    }
}
