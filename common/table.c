#include "common/table.h"

#include <stdbool.h>

#include "common/array.h"
#include "common/buffer.h"

typedef struct {
    int width;
    bool to_right;
} Column;

struct Table {
    ARRAY(Column) columns;
    ARRAY(char *) cells; // the headings are the first row
};

static int character_count(const char *text) {
    int count = 0;
    for (; *text; text++)
        count += (*text & 0xc0) != 0x80;
    return count;
}

Table *table_create(const char *headings) {
    Table *table = memory_zeroed(1, sizeof *table);
    do {
        bool to_right = *headings == '>';
        headings += to_right;
        int length = (int)strcspn(headings, "|");
        array_push(&table->columns, (Column){.to_right = to_right});
        table_cell(table, "%.*s", length, headings);
        headings += length;
    } while (*headings++);
    return table;
}

void table_cell(Table *table, const char *format, ...) {
    Buffer raw = {0}, cell = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&raw, format, arguments);
    va_end(arguments);
    buffer_append_escaped(&cell, raw.data, raw.size);
    buffer_free(&raw);

    Column *column = &table->columns.items[table->cells.count % table->columns.count];
    int width = character_count(buffer_string(&cell));
    if (width > column->width)
        column->width = width;
    array_push(&table->cells, buffer_take(&cell));
}

static void print_rule(const Table *table, FILE *stream) {
    for (size_t i = 0; i < table->columns.count; i++) {
        fputc('|', stream);
        for (int dash = 0; dash <= table->columns.items[i].width; dash++)
            fputc('-', stream);
        fputc(table->columns.items[i].to_right ? ':' : '-', stream);
    }
    fputs("|\n", stream);
}

void table_print(const Table *table, TableStyle style, FILE *stream) {
    bool markdown = style == TABLE_MARKDOWN;
    for (size_t i = 0; i < table->cells.count; i++) {
        const char *cell = table->cells.items[i];
        Column column = table->columns.items[i % table->columns.count];
        bool ends_row = (i + 1) % table->columns.count == 0;
        int padding = column.width - character_count(cell);
        int before = column.to_right ? padding : 0;
        int after = markdown || !ends_row ? padding - before + (markdown ? 1 : 2) : 0;
        fprintf(stream, "%s%*s%s%*s", markdown ? "| " : "", before, "", cell, after, "");
        if (ends_row)
            fputs(markdown ? "|\n" : "\n", stream);
        if (markdown && i + 1 == table->columns.count)
            print_rule(table, stream);
    }
}

void table_destroy(Table *table) {
    for (size_t i = 0; i < table->cells.count; i++)
        free(table->cells.items[i]);
    array_free(&table->cells);
    array_free(&table->columns);
    free(table);
}
